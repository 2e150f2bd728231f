// An implementation for tests: `cpu` in this process, on the verifier's buffers, with a hook on what it
// writes.
#pragma once

#include <functional>
#include <memory>

#include "verify/execute/kernel.h"
#include "verify/plugin/host_call.h"

namespace fla_verify::testing {

class PlantedKernel : public Kernel {
 public:
  using Hook = std::function<void(const FlaCall&)>;  // after each step; what it throws is the kernel's error

  static std::shared_ptr<Implementation> open(const Hook& hook) {
    return run_in_process(std::make_unique<PlantedKernel>(hook));
  }

  explicit PlantedKernel(Hook hook) : hook_(std::move(hook)) {}

  ImplementationInfo info() const override { return cpu_->info(); }
  bool on_gpu() const override { return false; }
  bool has_backward() const override { return true; }

  int plan(const FlaCall& call, FlaPlan& plan) override { return cpu_->plan(call, plan); }
  int forward(const FlaCall& call) override { return then_hook(cpu_->forward(call), call); }
  int backward(const FlaCall& call) override { return then_hook(cpu_->backward(call), call); }

 private:
  int then_hook(int status, const FlaCall& call) {
    hook_(call);
    return status;
  }

  std::unique_ptr<Kernel> cpu_ = load_kernel("cpu");
  Hook hook_;
};

// Changes a tensor of the step, if it has it.
inline void edit_tensor(const FlaCall& call, const char* name, const std::function<void(Tensor&)>& edit) {
  const DLTensor* target = fla_tensor(&call, name);
  if (target == nullptr) return;
  Tensor values = read_tensor(*target);
  edit(values);
  write_tensor(values, *target);
}

}  // namespace fla_verify::testing
