// An implementation for tests: the oracle in this process, with hooks to get things wrong.
#pragma once

#include <functional>

#include "reference/core/evaluate.h"
#include "verify/execute/implementation.h"

namespace fla_verify::testing {

class FakeImplementation : public Implementation {
 public:
  std::function<Call(const Call&)> misread;                           // the call that it really answers
  std::function<void(const Call&, const RunSettings&, Run&)> tamper;  // with the finished run
  int runs_since_restart = 0;

  FakeImplementation() {
    for (const Operator* op : operators()) info_.variants.push_back({op->name, "fake"});
  }

  const ImplementationInfo& info() override { return info_; }
  void restart() override { runs_since_restart = 0; }

  Run run(const Call& call, const RunSettings& settings) override {
    if (&call.op() != &find_operator(call.op().name)) {
      return {.outcome = Run::Outcome::unsupported, .message = "it knows no other convention"};
    }
    ++runs_since_restart;
    const Tensors exact = evaluate_oracle(misread ? misread(call) : call);
    Run run;
    run.precision = call.default_precision();
    for (const Field& field : call.results()) {
      const auto found = exact.find(field.name);
      run.results[field.name] =
          found == exact.end() ? Tensor(field.dtype, field.shape) : found->second.cast(field.dtype);
    }
    if (tamper) tamper(call, settings, run);
    return run;
  }

 private:
  ImplementationInfo info_{"fake", "CPU"};
};

// Adds `amount` to every element of one token, counted among the B * T, if the tensor has it.
inline void spoil_token(Tensor& tensor, int64_t token, double amount = 10) {
  const int64_t tokens = tensor.shape()[0] * tensor.shape()[1];
  if (token >= tokens) return;
  const int64_t width = tensor.size() / tokens;
  for (int64_t i = token * width; i < (token + 1) * width; ++i) tensor.set(i, tensor.get(i) + amount);
}

}  // namespace fla_verify::testing
