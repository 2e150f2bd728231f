#include "gpu/based/based.h"

#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

BasedArgs based_args(const Call& call) {
  return {.q = call.tensor("q"),
          .k = call.tensor("k"),
          .v = call.tensor("v"),
          .cu_seqlens = call.tensor("cu_seqlens"),
          .o = call.tensor("o"),
          .z = call.tensor("z"),
          .scale = call.number("scale"),
          .use_norm = call.flag("use_norm")};
}

BasedGradients based_gradients(const Call& call) {
  return {call.tensor("do"), call.tensor("dz"), call.tensor("dq"), call.tensor("dk"), call.tensor("dv")};
}

// bf16's states are small beside the call's tensors. The others are not worth their memory.
bool keeps_states(const Call& call) {
  return call.needs_backward() && call.tensor("v").dtype == DType::kBf16;
}

void plan(const Call& call, FlaPlan& plan) {
  const BasedArgs args = based_args(call);
  (keeps_states(call) ? plan.saved_bytes : plan.forward_workspace_bytes) = workspace_bytes(args);
  if (!call.needs_backward()) return;
  check(args, based_gradients(call));
  plan.backward_workspace_bytes = backward_workspace_bytes(args);
}

void forward(const Call& call) {
  based(based_args(call), keeps_states(call) ? call.saved() : call.workspace(), call.stream());
}

void backward(const Call& call) {
  based_backward(based_args(call), based_gradients(call), keeps_states(call) ? call.saved() : Workspace{},
                 call.workspace(), call.stream());
}

}  // namespace

Binding based_binding() { return {{"based", "chunk"}, plan, forward, backward}; }

}  // namespace fla_verify::gpu::plugin
