// It covers flash-linear-attention's rms_norm_gated and the rmsnorm_fn that it shares with mamba_ssm.
#include "reference/operators/gated_rms_norm/gated_rms_norm.h"

namespace fla_verify {

const Operator& gated_rms_norm() {
  static constexpr HeadFunctions kFunctions = {rms_norm::oracle<double>, rms_norm::oracle<Complex>,
                                               rms_norm::chunked};
  static const std::vector<std::string> tokens = {"B", "T", "D"};
  static const Operator op = {
      .name = "gated_rms_norm",
      .aliases = {"rms_norm_gated", "rmsnorm_gated", "gated_rmsnorm"},
      .summary = "an RMS norm of each token, with a gate",
      .sizes = {{"D", "channels", 64, 2048}},
      .type_keys = {{"weight_dtype", {"dtype", "fp32"}}},
      .inputs = {{.name = "x", .axes = tokens, .role = Role::value, .aliases = {"hidden_states"}},
                 {.name = "g", .axes = tokens, .role = Role::value, .aliases = {"z", "gate"}},
                 {.name = "weight",
                  .axes = {"D"},
                  .type = "weight_dtype",
                  .presence = Presence::usual,
                  .neutral = 1,
                  .aliases = {"w"}},
                 {.name = "bias", .axes = {"D"}, .type = "weight_dtype", .presence = Presence::rare},
                 {.name = "residual", .axes = tokens, .role = Role::value, .presence = Presence::rare}},
      .outputs = {{.name = "y", .axes = tokens, .type = "x", .aliases = {"out", "o", "output"}}},
      .options = {{.name = "eps",
                   .kind = OptionKind::real,
                   .summary = "is added to the mean square",
                   .default_text = "1e-06",
                   .samples = {"0.1", "1e-05"},
                   .aliases = {"epsilon", "variance_epsilon", "norm_eps"}},
                  {.name = "activation",
                   .kind = OptionKind::word,
                   .summary = "of the gate; swish is also called silu",
                   .default_text = "swish",
                   .samples = {"sigmoid"},
                   .synonyms = {{"silu", "swish"}}},
                  {.name = "norm_before_gate",
                   .summary = "gates the norm's result; if false, its argument",
                   .default_text = "true",
                   .samples = {"false"}},
                  {.name = "group_size",
                   .kind = OptionKind::integer,
                   .summary = "this many channels are normalised together; all by default",
                   .samples = {"16"},
                   .divides = "D"}},
      .head = &kFunctions};
  return op;
}

}  // namespace fla_verify
