// Runs a kernel on the verifier's buffers:
//
//   lay out, plan, fill and poison, forward, read the outputs, poison the workspace again, backward, read
//   the gradients, and check that nothing else changed.

#include <fmt/core.h>
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <cstring>

#include "verify/execute/device/gpu.h"
#include "verify/execute/enlarged.h"
#include "verify/execute/frame.h"
#include "verify/execute/kernel.h"
#include "verify/plugin/host_call.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

// Ends a run early.
struct Stop : std::runtime_error {
  Stop(Run::Outcome how, const std::string& why) : std::runtime_error(why), outcome(how) {}
  Run::Outcome outcome;
};

void expect_ok(int status, const Frame& frame, std::string_view step) {
  if (status == FLA_OK) return;
  const std::string reason = frame.message();
  if (status == FLA_UNSUPPORTED)
    throw Stop(Run::Outcome::unsupported, reason.empty() ? "no reason given" : reason);
  throw Stop(Run::Outcome::error, reason.empty() ? fmt::format("{} returned {} and no message", step, status)
                                                 : fmt::format("{} failed: {}", step, reason));
}

// The fields that a comma-separated list names, with or without this prefix.
std::vector<std::string> named_in(const char* list, const std::vector<Field>& fields,
                                  const std::string& prefix = "") {
  std::string text = list == nullptr ? "" : list;
  std::ranges::replace(text, ',', ' ');
  std::vector<std::string> names;
  for (const std::string& word : words_of(text)) {
    for (const Field& field : fields) {
      if (field.name == word || field.name == prefix + word) names.push_back(field.name);
    }
  }
  return names;
}

void check_unchanged(const Buffer& buffer, const Tensor& before, std::string_view role,
                     std::vector<MemoryFault>& faults) {
  if (buffer.holds(before, faults)) return;
  const Tensor after = buffer.unload(faults);
  const std::size_t width = size_of(before.dtype());
  int64_t changed = 0;
  for (int64_t i = 0; i < before.size(); ++i) {
    changed += std::memcmp(&before.bytes()[i * width], &after.bytes()[i * width], width) != 0;
  }
  faults.push_back(
      {buffer.field().name, fmt::format("{} of its elements changed, although it is {}", changed, role)});
}

std::unique_ptr<Gpu> open_gpu(const Kernel& kernel, int index) try {
  return kernel.on_gpu() ? std::make_unique<Gpu>(index) : nullptr;
} catch (const DeviceError& error) {
  throw Unavailable(fmt::format("{} needs a GPU, but {}", kernel.info().name, error.what()));
}

bool is_large(const Call& call) {
  constexpr std::size_t kLargeBytes = 64 << 20;
  std::size_t bytes = 0;
  for (const auto& [name, tensor] : call.tensors()) bytes += tensor.bytes().size();
  return bytes >= kLargeBytes;
}

class InProcess : public Implementation {
 public:
  InProcess(std::unique_ptr<Kernel> kernel, const WorkerSettings& settings)
      : gpu_(open_gpu(*kernel, settings.index)),
        arena_(gpu_ ? device_space(*gpu_) : host_space(), !settings.sanitizer.empty()),
        kernel_(std::move(kernel)),
        info_(kernel_->info()),
        timed_(settings.timed) {
    if (info_.device.empty()) info_.device = gpu_ ? gpu_->name() : "CPU";
    if (gpu_) info_.versions += (info_.versions.empty() ? "" : ", ") + gpu_->driver_version();
    if (gpu_) info_.free_device_bytes = static_cast<int64_t>(gpu_->free_bytes()) / kernel_->processes();
    info_.enlarges = true;
  }

  const ImplementationInfo& info() override { return info_; }
  void restart() override {}

  Run run(const Call& call, const RunSettings& settings) override {
    Run run;
    const auto stop = [&](Run::Outcome outcome, const std::string& message) {
      call_.reset();
      return Run{
          .outcome = outcome, .variant = variant_, .message = message, .memory_faults = run.memory_faults};
    };
    try {
      attempt(call, settings, run);
      if (!timed_ && is_large(*call_)) return_memory();
      return run;
    } catch (const Stop& early) {
      Run stopped = stop(early.outcome, early.what());
      if (early.outcome == Run::Outcome::unsupported)
        stopped.unwanted = named_in(plan_.omitted, call.arguments(), "d");
      kernel_->annotate(stopped);
      return stopped;
    } catch (const DeviceError& error) {
      return stop(Run::Outcome::crash, error.what());
    } catch (const OutOfMemory& error) {
      return stop(Run::Outcome::not_run, std::string("the case does not fit: ") + error.what());
    } catch (const std::bad_alloc&) {
      return stop(Run::Outcome::not_run, "the case does not fit: there is no memory to copy its tensors");
    }
  }

  Timing time_last_run() override {
    if (!call_) return {.problem = "the last run did not succeed"};
    try {
      Timing timing = time_call();
      if (gpu_ && !bandwidth_) bandwidth_ = copy_bandwidth(*gpu_);
      timing.copy_bytes_per_second = bandwidth_.value_or(0);
      return timing;
    } catch (const std::exception& error) {
      return {.problem = error.what()};
    }
  }

 private:
  // The verifier needs it, to judge the results.
  void return_memory() {
    call_.reset();
    enlarged_.reset();
    arena_.discard();
    malloc_trim(0);
  }

  Frame frame(Step step) {
    const DLDevice device = gpu_ ? DLDevice{kDLCUDA, gpu_->ordinal()} : DLDevice{kDLCPU, 0};
    return {*call_, variant_, step, arena_, device, gpu_ ? gpu_->stream() : nullptr};
  }

  void attempt(const Call& call, const RunSettings& settings, Run& run) {
    if (gpu_) gpu_->make_current();
    plan_ = {};
    variant_ = settings.variant;
    call_ = call.backward() && !kernel_->has_backward() ? call.forward_only() : call;
    enlarged_.reset();
    if (!settings.enlargement.empty()) call_ = enlarged_.emplace(*call_, settings.enlargement).call();
    arena_.lay_out(*call_, settings.layout);
    kernel_->begin(*call_, arena_.lease());
    kernel_->choose_configurations(settings.autotune);
    choose_variant(settings.variant);

    run.variant = variant_;
    run.precision = from_plugin_precision(plan_.precision).value_or(call.default_precision());
    run.deterministic = plan_.nondeterministic == 0;
    run.batch_invariant = plan_.batch_invariant != 0;
    for (const Field& result : call.results()) {
      if (call_->find_field(result.name) == nullptr) run.omitted.push_back(result.name);
    }

    enlarged_ ? enlarged_->load(arena_, settings.fill) : arena_.load(*call_, settings.fill);
    saved_ = arena_.scratch("saved", plan_.saved_bytes, settings.fill);
    execute(Step::forward, settings.fill, run);
    if (call_->backward()) execute(Step::backward, settings.fill, run);
    check_the_rest(settings.fill, run);

    // Read last, because a Python function shows only by running which outputs it has.
    kernel_->annotate(run);
    for (const std::string& name : run.missing) run.results.erase(name);
    for (const std::string& name : named_in(plan_.omitted, call_->results())) {
      run.omitted.push_back(name);
      run.results.erase(name);
    }
    if (enlarged_) enlarged_->enter_furthest(run);
  }

  void choose_variant(const std::string& wanted) {
    std::string refusal = fmt::format("{} has no {}kernel for {}", info_.name,
                                      wanted.empty() ? "" : wanted + " ", call_->op().name);
    for (const Variant& variant : info_.variants) {
      if (variant.op != call_->op().name || (!wanted.empty() && wanted != variant.name)) continue;
      variant_ = variant.name;
      try {
        return make_plan();
      } catch (const Stop& early) {
        if (early.outcome != Run::Outcome::unsupported) throw;
        refusal = early.what();
      }
    }
    throw Stop(Run::Outcome::unsupported, refusal);
  }

  void make_plan() {
    const Frame planned = frame(Step::plan);
    plan_ = {.size = sizeof(FlaPlan)};
    invoke("plan", planned, [&] { return kernel_->plan(planned.get(), plan_); });
    if (plan_.precision != FLA_PRECISION_DEFAULT && !from_plugin_precision(plan_.precision)) {
      throw Stop(Run::Outcome::error,
                 fmt::format("plan set the precision to {}, which is no FLA_PRECISION_*", plan_.precision));
    }
  }

  // A fault on the GPU outranks whatever status the kernel reports because of it.
  void invoke(std::string_view step, const Frame& frame, const std::function<int()>& function) {
    int status = FLA_ERROR;
    std::optional<std::string> thrown;
    if (gpu_) gpu_->synchronize();
    try {
      status = function();
    } catch (const std::exception& error) {
      thrown = error.what();
    }
    if (gpu_) gpu_->synchronize();
    if (thrown) throw Stop(Run::Outcome::error, fmt::format("{} threw an exception: {}", step, *thrown));
    expect_ok(status, frame, step);
  }

  void execute(Step step, Fill fill, Run& run) {
    const bool forward = step == Step::forward;
    const char* name = forward ? "forward" : "backward";
    const Block workspace = arena_.scratch(
        "workspace", forward ? plan_.forward_workspace_bytes : plan_.backward_workspace_bytes, fill);
    Frame arguments = frame(step);
    arguments.set_scratch(workspace, saved_);
    invoke(name, arguments,
           [&] { return forward ? kernel_->forward(arguments.get()) : kernel_->backward(arguments.get()); });
    if (!arguments.message().empty()) run.printed += arguments.message() + "\n";

    // After the last step, check_the_rest() reads the arguments too.
    std::vector<Field> fields = call_->results();
    if (forward && call_->backward()) {
      std::erase_if(fields, [](const Field& field) { return field.kind != Field::Kind::output; });
    } else {
      append(fields, call_->arguments());
    }
    arena_.read_ahead(fields, {workspace, saved_});

    workspace.check_guards("workspace", fill_byte(fill), 1, run.memory_faults);
    for (const Field& result : call_->results()) {
      if ((result.kind == Field::Kind::output) != forward) continue;
      run.results.emplace(result.name, enlarged_ ? enlarged_->unload(arena_, result, fill, run.memory_faults)
                                                 : arena_.buffer(result.name).unload(run.memory_faults));
    }
  }

  void check_the_rest(Fill fill, Run& run) {
    std::vector<MemoryFault> faults;
    saved_.check_guards("saved", fill_byte(fill), 1, faults);
    for (const Field& argument : call_->arguments()) {
      if (is_pool(*call_, argument)) continue;
      enlarged_
          ? enlarged_->check_unchanged(arena_, argument, fill, faults)
          : check_unchanged(arena_.buffer(argument.name), call_->tensor(argument.name), "an input", faults);
    }
    for (const Field& result : call_->results()) {
      if (!call_->backward() || enlarged_ || result.kind != Field::Kind::output) continue;
      check_unchanged(arena_.buffer(result.name), run.results.at(result.name), "an input of the backward",
                      faults);
    }
    for (const MemoryFault& fault : faults) add_new(run.memory_faults, fault);
  }

  Timing time_call() {
    if (gpu_) gpu_->make_current();
    if (const std::optional<NativeCall> native = kernel_->native_call()) {
      Timing timing = gpu_ ? time_on_gpu(*gpu_, nullptr, native->call) : time_on_host(native->call);
      timing.extra_bytes = native->extra_bytes();
      return timing;
    }
    const std::size_t bytes =
        std::max(plan_.forward_workspace_bytes, call_->backward() ? plan_.backward_workspace_bytes : 0);
    const Block workspace = arena_.scratch("workspace", bytes, Fill::nan);
    Frame forward = frame(Step::forward), backward = frame(Step::backward);
    forward.set_scratch({.data = workspace.data, .bytes = plan_.forward_workspace_bytes}, saved_);
    backward.set_scratch({.data = workspace.data, .bytes = plan_.backward_workspace_bytes}, saved_);
    const auto call = [&] {
      expect_ok(kernel_->forward(forward.get()), forward, "forward");
      if (call_->backward()) expect_ok(kernel_->backward(backward.get()), backward, "backward");
    };
    Timing timing = gpu_ ? time_on_gpu(*gpu_, gpu_->stream(), call) : time_on_host(call);
    timing.extra_bytes = bytes + saved_.bytes;
    for (const Field& result : call_->results()) {
      if (!updated_in_place(*call_, result).empty()) continue;
      timing.extra_bytes += element_count(result.shape) * size_of(result.dtype);
    }
    return timing;
  }

  std::unique_ptr<Gpu> gpu_;
  Arena arena_;
  std::unique_ptr<Kernel> kernel_;  // destroyed first: it may still hold views of the arena
  ImplementationInfo info_;
  bool timed_;
  std::optional<double> bandwidth_;

  // Of the current or the last run.
  std::optional<Call> call_;
  std::optional<Enlarged> enlarged_;
  std::string variant_;
  FlaPlan plan_{};
  Block saved_;
};

}  // namespace

std::unique_ptr<Implementation> run_in_process(std::unique_ptr<Kernel> kernel,
                                               const WorkerSettings& settings) {
  return std::make_unique<InProcess>(std::move(kernel), settings);
}

}  // namespace fla_verify
