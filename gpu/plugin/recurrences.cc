#include <algorithm>

#include "gpu/plugin/variants.h"
#include "gpu/recurrences/arguments.h"

namespace fla_verify::gpu::plugin {
namespace {

const RecurrenceTraits& traits_in(const Call& call) {
  return *std::ranges::find(kRecurrences, call.op(),
                            [](const RecurrenceTraits& traits) { return std::string_view(traits.name); });
}

RecurrenceArgs arguments(const Call& call, RecurrenceKernel kernel, bool batch_invariant = false) {
  const bool before_chunks = call.flag("return_intermediate_states");
  const auto [token_states, batch_stride] = call.merged("token_states");
  return {.op = traits_in(call).op,
          .q = call.tensor("q"),
          .k = call.tensor("k"),
          .v = call.tensor("v"),
          .g = call.tensor(traits_in(call).gate_name),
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
          .forward_only = !call.needs_backward(),
          .kernel = kernel,
          .has_initial_state = call.tensor("has_initial_state"),
          .final_state_indices = call.tensor("final_state_indices"),
          .num_accepted_tokens = call.tensor("num_accepted_tokens"),
          .token_state_indices = call.tensor("token_state_indices"),
          .parent_tokens = call.tensor("parent_tokens"),
          .disable_state_update = call.flag("disable_state_update"),
          .token_states = token_states,
          .token_states_batch_stride = batch_stride,
          .checkpoint_offsets = call.tensor("checkpoint_offsets"),
          .checkpoint_state = call.tensor("checkpoint_state"),
          .checkpoints = call.tensor(before_chunks ? "chunk_states" : "checkpoints"),
          .checkpoint_interval = static_cast<int>(call.number("checkpoint_interval").value_or(64)),
          .checkpoints_before = before_chunks,
          .batch_invariant = batch_invariant,
          .unfinished_sequences = call.tensor("unfinished_sequences"),
          .resumed_sequences = call.tensor("resumed_sequences")};
}

RecurrenceGradients gradients(const Call& call) {
  return {.d_o = call.tensor("do"),
          .dfinal_state = call.tensor("dfinal_state"),
          .dq = call.tensor("dq"),
          .dk = call.tensor("dk"),
          .dv = call.tensor("dv"),
          .dg = call.tensor((std::string("d") + traits_in(call).gate_name).c_str()),
          .dbeta = call.tensor("dbeta"),
          .dinitial_state = call.tensor("dinitial_state"),
          .dA_log = call.tensor("dA_log"),
          .ddt_bias = call.tensor("ddt_bias")};
}

template <RecurrenceKernel kKernel, bool kInvariant = false>
void plan_kernel(const Call& call, FlaPlan& result) {
  const RecurrencePlan chosen = plan(arguments(call, kKernel, kInvariant));
  if (chosen.kernel == RecurrenceKernel::kRecurrent) result.precision = FLA_PRECISION_FP32;
  if (chosen.kernel == RecurrenceKernel::kChunk) {
    result.precision = call.tensor("v").dtype == DType::kBf16 ? FLA_PRECISION_BF16 : FLA_PRECISION_FP16;
  }
  result.batch_invariant = kInvariant ? 1 : 0;
  result.saved_bytes = chosen.saved_bytes;
  result.forward_workspace_bytes = result.saved_bytes > 0 ? 0 : chosen.forward_workspace_bytes;
  result.backward_workspace_bytes = call.needs_backward() ? chosen.backward_workspace_bytes : 0;
}

// Serves just the calls that the chunked kernel could, but that the library gives to the recurrent one.
void plan_short(const Call& call, FlaPlan& result) {
  plan(arguments(call, RecurrenceKernel::kChunk));
  if (plan(arguments(call, RecurrenceKernel::kAuto)).kernel == RecurrenceKernel::kChunk) {
    call.refuse("the sequences fill chunks.",
                "this variant is the recurrent kernel, for short sequences only.",
                "use the variant chunk or recurrent.");
  }
  plan_kernel<RecurrenceKernel::kRecurrent>(call, result);
}

// In both directions, a step that is given `summaries` stops once it has written them.
template <RecurrenceKernel kKernel, bool kInvariant = false>
void forward(const Call& call) {
  const RecurrenceArgs args = arguments(call, kKernel, kInvariant);
  const Workspace workspace = call.saved().bytes > 0 ? call.saved() : call.workspace();
  if (const Output summaries = call.tensor("summaries")) {
    summarize(args, summaries, workspace, call.stream());
  } else {
    recurrence(args, workspace, call.stream());
  }
}

template <RecurrenceKernel kKernel, bool kInvariant = false>
void backward(const Call& call) {
  const RecurrenceArgs args = arguments(call, kKernel, kInvariant);
  if (const Output summaries = call.tensor("summaries")) {
    summarize_backward(args, gradients(call), summaries, call.saved(), call.workspace(), call.stream());
  } else {
    recurrence_backward(args, gradients(call), call.saved(), call.workspace(), call.stream());
  }
}

}  // namespace

std::vector<Binding> recurrence_bindings() {
  using enum RecurrenceKernel;
  std::vector<Binding> list;
  for (const RecurrenceTraits& traits : kRecurrences) {
    list.push_back({{traits.name, "short"}, plan_short, forward<kRecurrent>, backward<kRecurrent>});
    list.push_back({{traits.name, "chunk"}, plan_kernel<kChunk>, forward<kChunk>, backward<kChunk>});
    list.push_back(
        {{traits.name, "recurrent"}, plan_kernel<kRecurrent>, forward<kRecurrent>, backward<kRecurrent>});
    list.push_back(
        {{traits.name, "invariant"}, plan_kernel<kAuto, true>, forward<kAuto, true>, backward<kAuto, true>});
  }
  return list;
}

}  // namespace fla_verify::gpu::plugin
