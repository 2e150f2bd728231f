#include "gpu/oja/oja.h"

#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

OjaArgs oja_args(const Call& call, OjaKernel kernel) {
  return {.q = call.tensor("q"),
          .k = call.tensor("k"),
          .v = call.tensor("v"),
          .gv = call.tensor("gv"),
          .beta = call.tensor("beta"),
          .initial_state = call.tensor("initial_state"),
          .cu_seqlens = call.tensor("cu_seqlens"),
          .A_log = call.tensor("A_log"),
          .dt_bias = call.tensor("dt_bias"),
          .state_indices = call.tensor("state_indices"),
          .o = call.tensor("o"),
          .final_state = call.tensor(call.tensor("state_indices") ? "initial_state" : "final_state"),
          .scale = call.number("scale"),
          .lower_bound = call.number("lower_bound"),
          .use_q_l2norm = call.flag("use_q_l2norm"),
          .use_k_l2norm = call.flag("use_k_l2norm"),
          .beta_is_logit = call.flag("beta_is_logit"),
          .allow_neg_eigval = call.flag("allow_neg_eigval"),
          .kernel = kernel};
}

void plan_recurrent(const Call& call, FlaPlan& result) {
  result.precision = FLA_PRECISION_FP32;
  result.forward_workspace_bytes = plan(oja_args(call, OjaKernel::kRecurrent)).forward_workspace_bytes;
}

void forward_recurrent(const Call& call) {
  gated_oja_rule(oja_args(call, OjaKernel::kRecurrent), call.workspace(), call.stream());
}

}  // namespace

Binding recurrent_oja_binding() {
  return {{"gated_oja_rule", "recurrent"}, plan_recurrent, forward_recurrent, nullptr};
}

}  // namespace fla_verify::gpu::plugin
