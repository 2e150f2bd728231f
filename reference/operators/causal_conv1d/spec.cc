// The tensors lie as flash-linear-attention has them. Conventions give the causal-conv1d package's layout.
#include "reference/recurrences/spec.h"

#include "reference/core/serving.h"
#include "reference/operators/causal_conv1d/causal_conv1d.h"

namespace fla_verify {

const Operator& causal_conv1d() {
  static constexpr HeadFunctions kFunctions = {convolution::oracle<double>, convolution::oracle<Complex>,
                                               convolution::chunked};
  static const Operator described = [] {
    const std::vector<std::string> tokens = {"B", "T", "D"};
    Operator op = {
        .name = "causal_conv1d",
        .aliases = {"conv1d", "short_convolution"},
        .summary = "a short causal convolution of each channel",
        .sizes = {{"W", "the convolution's width", 4, 4, {2, 3, 4}}, {"D", "channels", 64, 2048}},
        .type_keys = {{"weight_dtype", {"dtype", "fp32"}}},
        .inputs = {{.name = "x", .axes = tokens, .role = Role::value, .aliases = {"hidden_states"}},
                   {.name = "weight", .axes = {"D", "W"}, .type = "weight_dtype", .aliases = {"w"}},
                   {.name = "bias",
                    .axes = {"D"},
                    .type = "weight_dtype",
                    .presence = Presence::usual,
                    .neutral = 0},
                   {.name = "residual", .axes = tokens, .role = Role::value, .presence = Presence::rare}},
        .outputs = {{.name = "y", .axes = tokens, .type = "x", .aliases = {"out", "o", "output"}}},
        .options = {{.name = "activation",
                     .kind = OptionKind::word,
                     .summary = "is applied before the residual; none by default",
                     .samples = {"silu"},
                     .synonyms = {{"swish", "silu"}}}},
        .offsets_span_batch = true,
        .head = &kFunctions};
    recurrences::add_state(op, {.axes = {"N", "D", "W"},
                                .like = "x",
                                .aliases = {"conv_state", "conv_states", "cache"},
                                .slot_aliases = {"conv_state_indices"}});
    op.inputs.push_back(has_initial_state_input());
    return op;
  }();
  return described;
}

}  // namespace fla_verify
