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

OjaGradients oja_gradients(const Call& call) {
  return {.d_o = call.tensor("do"),
          .dfinal_state = call.tensor("dfinal_state"),
          .dq = call.tensor("dq"),
          .dk = call.tensor("dk"),
          .dv = call.tensor("dv"),
          .dgv = call.tensor("dgv"),
          .dbeta = call.tensor("dbeta"),
          .dinitial_state = call.tensor("dinitial_state"),
          .dA_log = call.tensor("dA_log"),
          .ddt_bias = call.tensor("ddt_bias")};
}

template <OjaKernel kKernel>
void plan_oja(const Call& call, FlaPlan& result) {
  const OjaPlan chosen = plan(oja_args(call, kKernel));
  if (kKernel == OjaKernel::kRecurrent) result.precision = FLA_PRECISION_FP32;
  if (kKernel == OjaKernel::kChunk) {
    result.precision = call.tensor("v").dtype == DType::kBf16 ? FLA_PRECISION_BF16 : FLA_PRECISION_FP16;
  }
  result.saved_bytes = call.needs_backward() ? chosen.saved_bytes : 0;
  result.forward_workspace_bytes = result.saved_bytes > 0 ? 0 : chosen.forward_workspace_bytes;
  result.backward_workspace_bytes = call.needs_backward() ? chosen.backward_workspace_bytes : 0;
}

// Serves just the calls that the chunked kernel could, but that the library gives to the recurrent one.
void plan_short(const Call& call, FlaPlan& result) {
  plan(oja_args(call, OjaKernel::kChunk));
  if (plan(oja_args(call, OjaKernel::kAuto)).kernel == OjaKernel::kChunk) {
    call.refuse("the sequences fill chunks.",
                "this variant is the recurrent kernel, for short sequences only.",
                "use the variant chunk or recurrent.");
  }
  plan_oja<OjaKernel::kRecurrent>(call, result);
}

template <OjaKernel kKernel>
void forward(const Call& call) {
  gated_oja_rule(oja_args(call, kKernel), call.saved().bytes > 0 ? call.saved() : call.workspace(),
                 call.stream());
}

template <OjaKernel kKernel>
void backward(const Call& call) {
  gated_oja_rule_backward(oja_args(call, kKernel), oja_gradients(call), call.saved(), call.workspace(),
                          call.stream());
}

}  // namespace

Binding chunked_oja_binding() {
  constexpr OjaKernel kKernel = OjaKernel::kChunk;
  return {{"gated_oja_rule", "chunk"}, plan_oja<kKernel>, forward<kKernel>, backward<kKernel>};
}

Binding recurrent_oja_binding() {
  constexpr OjaKernel kKernel = OjaKernel::kRecurrent;
  return {{"gated_oja_rule", "recurrent"}, plan_oja<kKernel>, forward<kKernel>, nullptr};
}

Binding short_oja_binding() {
  Binding binding = recurrent_oja_binding();
  binding.variant.name = "short";
  binding.plan = plan_short;
  return binding;
}

}  // namespace fla_verify::gpu::plugin
