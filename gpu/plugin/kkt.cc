#include "gpu/triangular/kkt.h"

#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

KktArgs kkt_args(const Call& call) {
  return {.k = call.tensor("k"),
          .beta = call.tensor("beta"),
          .g = call.tensor("g"),
          .cu_seqlens = call.tensor("cu_seqlens"),
          .A = call.tensor("A")};
}

void plan(const Call& call, FlaPlan& plan) {
  if (call.flag("invert"))
    call.refuse("invert is set.", "this kernel does not invert.", "call solve_tril on A.");
  const KktArgs args = kkt_args(call);
  check(args);
  // No operand is rounded, but the tensor cores truncate as they sum, which is coarser than fp32 arithmetic.
  plan.precision = args.k.dtype == DType::kFp32 ? FLA_PRECISION_FP32 : FLA_PRECISION_TF32;
}

void forward(const Call& call) { scaled_dot_kkt(kkt_args(call), call.stream()); }

}  // namespace

Binding kkt_binding() { return {{"scaled_dot_kkt", "chunk"}, plan, forward, nullptr}; }

}  // namespace fla_verify::gpu::plugin
