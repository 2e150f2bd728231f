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

// The status and the message, and the bytes of both workspaces and of the saved buffer.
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

struct Library {
  explicit Library(const std::string& name) : kernel(load(name)) {}

  std::vector<std::string> variants(const std::string& op) const {
    std::vector<std::string> names;
    for (const Variant& variant : kernel->info().variants) {
      if (variant.op == op) names.push_back(variant.name);
    }
    return names;
  }

  std::shared_ptr<Kernel> kernel;
};

// A call, converted once. It can run many times, from any thread, on tensors that are laid out alike.
class LibraryStep {
 public:
  LibraryStep(const Library& library, std::string op, std::string variant, std::vector<Argument> arguments,
              Options options, bool needs_backward, int device)
      : kernel_(library.kernel),
        op_(std::move(op)),
        variant_(std::move(variant)),
        arguments_(std::move(arguments)),
        option_texts_(std::move(options)),
        options_(plugin_options(find_operator(op_), option_texts_)),
        needs_backward_(needs_backward),
        device_(device) {
    for (auto& [name, address, dtype, shape, strides, written] : arguments_) {
      const DLTensor tensor = {.data = reinterpret_cast<void*>(address),
                               .device = {kernel_->on_gpu() ? kDLCUDA : kDLCPU, device},
                               .ndim = static_cast<int>(shape.size()),
                               .dtype = to_dlpack(parse_dtype(dtype).value()),
                               .shape = shape.data(),
                               .strides = strides.data()};
      tensors_.push_back({name.c_str(), tensor, static_cast<uint32_t>(written ? FLA_WRITE : FLA_READ)});
    }
  }
  LibraryStep(const LibraryStep&) = delete;  // it points into itself
  LibraryStep& operator=(const LibraryStep&) = delete;

  Answer plan() const {
    Message message{};
    FlaPlan plan{.size = sizeof(FlaPlan)};
    const int status = kernel_->plan(begin_call(tensors_, message), plan);
    return {status, message.data(), plan.forward_workspace_bytes, plan.backward_workspace_bytes,
            plan.saved_bytes};
  }

  // `addresses` has one for each argument.
  void run(bool backward, const std::vector<uintptr_t>& addresses, uintptr_t stream, Block workspace,
           Block saved) const {
    std::vector<FlaTensor> tensors = tensors_;
    for (std::size_t i = 0; i < tensors.size(); ++i)
      tensors[i].tensor.data = reinterpret_cast<void*>(addresses.at(i));
    Message message{};
    FlaCall call = begin_call(tensors, message);
    call.workspace = reinterpret_cast<void*>(std::get<0>(workspace));
    call.workspace_bytes = std::get<1>(workspace);
    call.saved = reinterpret_cast<void*>(std::get<0>(saved));
    call.saved_bytes = std::get<1>(saved);
    call.stream = reinterpret_cast<void*>(stream);
    if ((backward ? kernel_->backward(call) : kernel_->forward(call)) != FLA_OK)
      throw std::runtime_error(message.data());
  }

 private:
  using Message = std::array<char, FLA_MESSAGE_BYTES>;

  FlaCall begin_call(const std::vector<FlaTensor>& tensors, Message& message) const {
    if (kernel_->on_gpu()) select_gpu(device_);
    return {.size = sizeof(FlaCall),
            .op = op_.c_str(),
            .variant = variant_.c_str(),
            .tensors = tensors.data(),
            .tensor_count = tensors.size(),
            .options = options_.data(),
            .option_count = options_.size(),
            .needs_backward = needs_backward_,
            .message = message.data()};
  }

  std::shared_ptr<Kernel> kernel_;
  std::string op_, variant_;
  std::vector<Argument> arguments_;
  Options option_texts_;
  std::vector<FlaOption> options_;
  std::vector<FlaTensor> tensors_;
  bool needs_backward_;
  int device_;
};

}  // namespace

void bind_library(nb::module_& module) {
  nb::class_<Library>(module, "Library")
      .def(nb::init<const std::string&>())
      .def("variants", &Library::variants);
  nb::class_<LibraryStep>(module, "Step")
      .def(nb::init<const Library&, std::string, std::string, std::vector<Argument>, Options, bool, int>())
      .def("plan", &LibraryStep::plan)
      .def("run", &LibraryStep::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace fla_verify::python
