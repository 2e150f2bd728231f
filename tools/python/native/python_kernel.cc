// A Python adapter as a Kernel. It sees the verifier's own buffers, as DLPack's or NumPy's arrays.

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "reference/tensor/error.h"
#include "tools/python/native/module.h"
#include "verify/execute/kernel.h"
#include "verify/formats/conventions/engine_presets.h"
#include "verify/plugin/host_call.h"

namespace fla_verify::python {
namespace {

struct View {
  std::string kind, dtype;
  std::vector<std::string> axes;
  Shape shape, strides;
  DLTensor tensor;  // its own shape and strides do not outlive the step
  std::shared_ptr<const void> memory;
};

struct Request {
  const Operator* op;
  std::string variant, precision;
  bool backward, pooled, has_tokens;
  Options options, defaults;
  std::map<std::string, int64_t> sizes;
  std::map<std::string, View> tensors;
};

// The array keeps the view, and so its memory, alive.
template <class... Framework>
nb::ndarray<Framework...> to_array(const View& view, DLDataType type) {
  const std::vector<std::size_t> shape(view.shape.begin(), view.shape.end());
  return {view.tensor.data,
          shape.size(),
          shape.data(),
          nb::find(view),
          view.strides.data(),
          {type.code, type.bits, type.lanes},
          view.tensor.device.device_type,
          view.tensor.device.device_id};
}

// Not every framework takes fp8 through DLPack, and NumPy has no bf16 either. They get the bits.
DLDataType portable_type(const View& view, bool has_bf16) {
  const DLDataType type = view.tensor.dtype;
  return type.bits == 8 || (type.code == kDLBfloat && !has_bf16) ? DLDataType{kDLUInt, type.bits, 1} : type;
}

const DLTensor& tensor_of(View& view) {
  view.tensor.shape = view.shape.data();
  view.tensor.strides = view.strides.data();
  return view.tensor;
}

nb::bytes in_fp32(View& view) {
  const Tensor values = read_tensor(tensor_of(view)).cast(DType::fp32);
  return nb::bytes(values.bytes().data(), values.bytes().size());
}

void store(View& view, const nb::ndarray<const double, nb::c_contig, nb::device::cpu>& values) {
  const Shape shape(values.shape_ptr(), values.shape_ptr() + values.ndim());
  write_tensor(Tensor(DType::fp64, shape, {values.data(), values.size()}), tensor_of(view));
}

Request make_request(const Call& call, const FlaCall& step, const std::shared_ptr<const void>& memory) {
  constexpr const char* kKinds[] = {"input", "output", "cotangent", "gradient"};
  const bool has_tokens = std::ranges::any_of(call.sequences(), &Sequence::length);
  Request request{&call.op(),      step.variant,  std::string(name_of(call.default_precision())),
                  call.backward(), call.pooled(), has_tokens,
                  call.options()};
  for (const OptionSpec& option : call.op().options) {
    const bool derived = option.default_of != nullptr && option.default_of(call) == call.number(option.name);
    request.defaults[option.name] = derived ? call.options().at(option.name) : option.default_text;
  }
  request.sizes["N"] = std::ssize(call.sequences());
  for (const FlaTensor& entry : std::span(step.tensors, step.tensor_count)) {
    const Field& field = *call.find_field(entry.name);
    for (std::size_t axis = 0; axis < field.axes.size(); ++axis)
      request.sizes.emplace(field.axes[axis], field.shape[axis]);
    request.tensors[entry.name] = {kKinds[static_cast<int>(field.kind)],
                                   std::string(name_of(field.dtype)),
                                   field.axes,
                                   field.shape,
                                   Shape(entry.tensor.strides, entry.tensor.strides + entry.tensor.ndim),
                                   entry.tensor,
                                   memory};
  }
  return request;
}

bool is_error(const nb::python_error& error, const char* name) {
  return error.matches(nb::module_::import_("fla_verify._errors").attr(name));
}

std::string text_of(nb::handle value) {
  const nb::bytes encoded(nb::str(value).attr("encode")("utf-8", "backslashreplace"));
  return encoded.c_str();
}

// Whether it only says what its absence would. A law passes such a tensor to a kernel that was given none.
bool is_neutral(const Field& field, const Tensor& tensor) {
  if (field.kind != Field::Kind::input || !field.input->neutral) return false;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (tensor.get(i) != *field.input->neutral) return false;
  }
  return true;
}

InputError input_error(const nb::python_error& error) {
  const auto part = [&](const char* name) { return text_of(error.value().attr(name)); };
  return {part("problem"), part("cause"), part("fix")};
}

class PythonKernel : public Kernel {
 public:
  explicit PythonKernel(nb::object adapter)
      : adapter_(std::move(adapter)),
        autotuning_(adapter_.attr("autotuning")()),
        on_gpu_(nb::cast<bool>(adapter_.attr("framework").attr("on_gpu"))) {
    info_ = {.name = text_of(adapter_.attr("name")),
             .device = text_of(adapter_.attr("framework").attr("device")),
             .versions = text_of(adapter_.attr("versions")),
             .compiles_per_shape = nb::cast<bool>(adapter_.attr("compiles_per_shape")),
             .allocates = true,
             .autotunes = nb::cast<bool>(autotuning_.attr("present"))};
    using Listed = std::tuple<std::string, std::string, std::vector<std::string>, std::vector<std::string>>;
    for (const auto& [op, name, limits, serving] : nb::cast<std::vector<Listed>>(adapter_.attr("variants"))) {
      info_.variants.push_back({op, name, limits, serving});
    }
  }

  ~PythonKernel() override {
    const nb::gil_scoped_acquire lock;
    autotuning_.attr("close")();
    autotuning_.reset();
    attempt_.reset();
    adapter_.reset();
  }

  ImplementationInfo info() const override { return info_; }
  bool on_gpu() const override { return on_gpu_; }
  bool has_backward() const override { return true; }

  int processes() const override {
    const nb::gil_scoped_acquire lock;
    return nb::cast<int>(adapter_.attr("processes"));
  }

  void begin(const Call& call, const std::shared_ptr<const void>& memory) override {
    call_ = call;
    memory_ = memory;
    remarks_ = {};
    std::vector<std::string> tensors;
    for (const Field& field : call.arguments()) {
      if (!is_neutral(field, call.tensor(field.name))) tensors.push_back(field.name);
    }
    const nb::gil_scoped_acquire lock;
    try {
      adapter_.attr("require_parameters")(call.op().name, tensors);
    } catch (nb::python_error& error) {
      if (is_error(error, "InputError")) throw input_error(error);
      throw Interrupted{std::move(error)};
    }
  }

  void choose_configurations(const std::string& autotune) override {
    const nb::gil_scoped_acquire lock;
    autotuning_.attr("choose")(autotune);
  }

  int plan(const FlaCall& call, FlaPlan& plan) override {
    omitted_[0] = '\0';
    plan.omitted = omitted_.data();
    return guarded(call, [&] {
      attempt_ = adapter_.attr("plan")(make_request(*call_, call, memory_));
      plan.precision = to_plugin_precision(parse_precision(text_of(attempt_.attr("precision"))).value());
      plan.nondeterministic = !nb::cast<bool>(attempt_.attr("deterministic"));
      plan.batch_invariant = nb::cast<bool>(attempt_.attr("form").attr("declared").attr("batch_invariant"));
    });
  }

  int forward(const FlaCall& call) override {
    return guarded(call, [&] {
      reply_with(call, FLA_OK, text_of(attempt_.attr("forward")()));
      set_omitted(nb::str(",").attr("join")(attempt_.attr("omitted")));
      remarks_.missing = nb::cast<std::vector<std::string>>(attempt_.attr("missing"));
      remarks_.unused_results = text_of(attempt_.attr("unused"));
    });
  }

  int backward(const FlaCall& call) override {
    return guarded(call, [&] { reply_with(call, FLA_OK, text_of(attempt_.attr("backward")())); });
  }

  void annotate(Run& run) const override {
    if (run.outcome == Run::Outcome::ok) {
      const nb::gil_scoped_acquire lock;
      run.configurations = nb::cast<std::vector<std::string>>(autotuning_.attr("taken")());
      run.other_configurations = nb::cast<std::vector<std::string>>(autotuning_.attr("others")());
      run.missing = remarks_.missing;
      run.unused_results = remarks_.unused_results;
    } else {
      run.declared = remarks_.declared;
      run.unimplemented = remarks_.unimplemented;
      if (remarks_.outcome != Run::Outcome::ok) run.outcome = remarks_.outcome;
    }
  }

  std::optional<NativeCall> native_call() override {
    const auto invoke = [this](const char* method) {
      const nb::gil_scoped_acquire lock;
      return nb::cast<std::optional<int64_t>>(attempt_.attr(method)()).value_or(0);
    };
    return NativeCall{[invoke] { invoke("repeat"); }, [invoke] { return invoke("extra_bytes"); }};
  }

 private:
  void set_omitted(nb::handle names) {
    omitted_[text_of(names).copy(omitted_.data(), omitted_.size() - 1)] = '\0';
  }

  template <class Step>
  int guarded(const FlaCall& call, Step step) {
    const nb::gil_scoped_acquire lock;
    try {
      step();
      return FLA_OK;
    } catch (nb::python_error& error) {
      remarks_.declared = is_error(error, "Excluded");
      remarks_.unimplemented = is_error(error, "Unimplemented");
      if (is_error(error, "Crashed")) remarks_.outcome = Run::Outcome::crash;
      if (is_error(error, "TimedOut")) remarks_.outcome = Run::Outcome::timeout;
      if (is_error(error, "Unwanted")) set_omitted(error.value().attr("tensor"));
      if (is_error(error, "Unsupported")) return reply_with(call, FLA_UNSUPPORTED, text_of(error.value()));
      if (!error.matches(PyExc_Exception) && !error.matches(PyExc_SystemExit))
        throw Interrupted{std::move(error)};
      return reply_with(call, FLA_ERROR,
                        text_of(nb::module_::import_("fla_verify._errors").attr("summarize")(error.value())));
    }
  }

  nb::object adapter_, autotuning_, attempt_;
  bool on_gpu_;
  ImplementationInfo info_;
  std::optional<Call> call_;
  std::shared_ptr<const void> memory_;
  std::array<char, FLA_MESSAGE_BYTES> omitted_{};
  Run remarks_;  // what annotate() tells
};

[[noreturn]] void serve_adapter(const nb::callable& load) {
  const nb::gil_scoped_release unlocked;
  serve([&](const std::string& name, const WorkerSettings& settings) {
    const nb::gil_scoped_acquire lock;
    try {
      return std::make_unique<PythonKernel>(
          load(name, settings.operators, settings.declarations, settings.index, settings.timed));
    } catch (const nb::python_error& error) {
      if (is_error(error, "InputError")) throw input_error(error);
      throw Unavailable(is_error(error, "Unavailable") ? text_of(error.value()) : error.what());
    }
  });
}

void serve_child(int socket, const nb::object& adapter) {
  const std::unique_ptr<Implementation> implementation =
      run_in_process(std::make_unique<PythonKernel>(adapter),
                     {.index = nb::cast<int>(adapter.attr("framework").attr("index"))});
  const nb::gil_scoped_release unlocked;
  serve_in_place(socket, *implementation);
}

}  // namespace

void bind_kernels(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def_ro("kind", &View::kind)
      .def_ro("dtype", &View::dtype)
      .def_ro("axes", &View::axes)
      .def_ro("shape", &View::shape)
      .def_ro("strides", &View::strides)
      .def("dlpack", [](const View& view) { return to_array(view, portable_type(view, true)); })
      .def("numpy", [](const View& view) { return to_array<nb::numpy>(view, portable_type(view, false)); })
      .def("in_fp32", &in_fp32)
      .def("store", &store);

  nb::class_<Request>(module, "Request")
      .def_prop_ro(
          "op", [](const Request& request) { return request.op; }, nb::rv_policy::reference)
      .def_ro("variant", &Request::variant)
      .def_ro("precision", &Request::precision)
      .def_ro("backward", &Request::backward)
      .def_ro("pooled", &Request::pooled)
      .def_ro("has_tokens", &Request::has_tokens)
      .def_ro("options", &Request::options)
      .def_ro("defaults", &Request::defaults)
      .def_ro("sizes", &Request::sizes)
      .def_ro("tensors", &Request::tensors, nb::rv_policy::copy);

  module.def("preset_of", [](const std::string& text) { return engine_preset(Convention::parse(text)); });
  module.def("serve", &serve_adapter);
  module.def("serve_in_place", &serve_child);
  module.def("report_progress", &report_progress, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace fla_verify::python
