#include "gpu/triangular/solve.h"

#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

SolveArgs solve_args(const Call& call) {
  return {call.tensor("A"), call.tensor("cu_seqlens"), call.tensor("A_inv")};
}

SolveGradients solve_gradients(const Call& call) { return {call.tensor("dA_inv"), call.tensor("dA")}; }

void plan(const Call& call, FlaPlan& plan) {
  check(solve_args(call));
  if (call.needs_backward()) check(solve_args(call), solve_gradients(call));
  plan.precision = FLA_PRECISION_FP32;
}

void forward(const Call& call) { solve_tril(solve_args(call), call.stream()); }

void backward(const Call& call) {
  solve_tril_backward(solve_args(call), solve_gradients(call), call.stream());
}

}  // namespace

Binding solve_binding() { return {{"solve_tril", "chunk"}, plan, forward, backward}; }

}  // namespace fla_verify::gpu::plugin
