// A plugin's steps on a framework's own memory and stream, for fla_verify.ops and the oracle.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <mutex>

#include "tools/python/native/module.h"
#include "verify/execute/device/gpu.h"
#include "verify/execute/frame.h"
#include "verify/execute/installation.h"
#include "verify/execute/kernel.h"
#include "verify/plugin/host_call.h"

namespace fla_verify::python {
namespace {

// Name, address, type, shape, strides, and whether the step writes it.
using Argument = std::tuple<std::string, uintptr_t, std::string, Shape, Shape, bool>;
using Block = std::tuple<uintptr_t, std::size_t>;

// The status and the message; after `plan`, also the bytes of both workspaces and of the saved buffer.
using Answer = std::tuple<int, std::string, std::size_t, std::size_t, std::size_t>;

std::unique_ptr<Kernel> load(const std::string& name) {
  if (name != "cuda") return load_kernel(name);
  const std::filesystem::path path = installed_library(kKernelLibrary);
  if (!std::filesystem::exists(path)) {
    throw Unavailable(
        "this fla_verify was built without its CUDA kernels; reinstall it with nvcc on the PATH");
  }
  return plugin_kernel(load_plugin(path), name);
}

// The kernels' own CUDA runtime works in whichever context is current, and a framework's threads may have
// none.
void select_gpu(int ordinal) {
  static std::mutex mutex;
  static auto* gpus = new std::map<int, Gpu>;  // never destroyed: the driver may shut down first
  const std::lock_guard lock(mutex);
  gpus->try_emplace(ordinal, ordinal).first->second.make_current();
}

class Library {
 public:
  explicit Library(const std::string& name) : kernel_(load(name)) {}

  std::vector<std::string> variants(const std::string& op) const {
    std::vector<std::string> names;
    for (const Variant& variant : kernel_->info().variants) {
      if (variant.op == op) names.push_back(variant.name);
    }
    return names;
  }

  Answer call(const std::string& step, const std::string& op, const std::string& variant,
              std::vector<Argument> arguments, const Options& options, bool needs_backward, int device,
              uintptr_t stream, Block workspace, Block saved) {
    if (kernel_->on_gpu()) select_gpu(device);
    std::vector<FlaTensor> tensors;
    for (auto& [name, address, dtype, shape, strides, written] : arguments) {
      const DLTensor tensor = {.data = reinterpret_cast<void*>(address),
                               .device = {kernel_->on_gpu() ? kDLCUDA : kDLCPU, device},
                               .ndim = static_cast<int>(shape.size()),
                               .dtype = to_dlpack(parse_dtype(dtype).value()),
                               .shape = shape.data(),
                               .strides = strides.data()};
      tensors.push_back({name.c_str(), tensor, static_cast<uint32_t>(written ? FLA_WRITE : FLA_READ)});
    }
    const std::vector<FlaOption> converted = plugin_options(find_operator(op), options);
    std::array<char, FLA_MESSAGE_BYTES> message{};
    const FlaCall call = {.size = sizeof(FlaCall),
                          .op = op.c_str(),
                          .variant = variant.c_str(),
                          .tensors = tensors.data(),
                          .tensor_count = tensors.size(),
                          .options = converted.data(),
                          .option_count = converted.size(),
                          .needs_backward = needs_backward,
                          .workspace = reinterpret_cast<void*>(std::get<0>(workspace)),
                          .workspace_bytes = std::get<1>(workspace),
                          .saved = reinterpret_cast<void*>(std::get<0>(saved)),
                          .saved_bytes = std::get<1>(saved),
                          .stream = reinterpret_cast<void*>(stream),
                          .message = message.data()};
    FlaPlan plan{.size = sizeof(FlaPlan)};
    const int status = step == "plan"      ? kernel_->plan(call, plan)
                       : step == "forward" ? kernel_->forward(call)
                                           : kernel_->backward(call);
    return {status, message.data(), plan.forward_workspace_bytes, plan.backward_workspace_bytes,
            plan.saved_bytes};
  }

 private:
  std::unique_ptr<Kernel> kernel_;
};

}  // namespace

void bind_library(nb::module_& module) {
  nb::class_<Library>(module, "Library")
      .def(nb::init<const std::string&>())
      .def("variants", &Library::variants)
      .def("call", &Library::call, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace fla_verify::python
