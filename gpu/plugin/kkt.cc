#include "gpu/triangular/kkt.h"

#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

KktArgs kkt_args(const Call& call) {
  return {.k = call.tensor("k"),
          .beta = call.tensor("beta"),
          .g = call.tensor("g"),
          .cu_seqlens = call.tensor("cu_seqlens"),
          .A = call.tensor(call.flag("invert") ? "A_inv" : "A"),
          .invert = call.flag("invert")};
}

KktGradients kkt_gradients(const Call& call) {
  return {call.tensor(call.flag("invert") ? "dA_inv" : "dA"), call.tensor("dk"), call.tensor("dbeta"),
          call.tensor("dg")};
}

void plan(const Call& call, FlaPlan& plan) {
  const KktArgs args = kkt_args(call);
  check(args);
  if (call.needs_backward()) check(args, kkt_gradients(call));
  // No operand is rounded, but the tensor cores truncate as they sum, which is coarser than fp32 arithmetic.
  plan.precision = args.k.dtype == DType::kFp32 ? FLA_PRECISION_FP32 : FLA_PRECISION_TF32;
}

void forward(const Call& call) { scaled_dot_kkt(kkt_args(call), call.stream()); }

void backward(const Call& call) {
  scaled_dot_kkt_backward(kkt_args(call), kkt_gradients(call), call.stream());
}

}  // namespace

Binding kkt_binding() { return {{"scaled_dot_kkt", "chunk"}, plan, forward, backward}; }

}  // namespace fla_verify::gpu::plugin
