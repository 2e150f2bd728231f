#include "reference/recurrences/spec.h"

#include "reference/core/serving.h"

namespace fla_verify {
namespace recurrences {

void add_tokens(Operator& op, Rule rule) {
  op.wide_heads = "HV";
  op.sizes = {{"K", "the width of queries and keys", 64, 256}, {"V", "the width of values", 64, 256}};
  op.inputs.push_back({.name = "q",
                       .axes = {"B", "T", "H", "K"},
                       .role = Role::query,
                       .raw_when = "use_q_l2norm",
                       .aliases = {"query", "queries"}});
  op.inputs.push_back({.name = "k",
                       .axes = {"B", "T", "H", "K"},
                       .role = rule == Rule::delta ? Role::written_key : Role::key,
                       .raw_when = "use_k_l2norm",
                       .aliases = {"key", "keys"}});
  op.inputs.push_back({.name = "v",
                       .axes = {"B", "T", "HV", "V"},
                       .role = rule == Rule::oja ? Role::written_key : Role::value,
                       .aliases = {"value", "values"}});
  op.options.push_back(scale_option());
  op.options.push_back({.name = "use_q_l2norm",
                        .summary = "replaces q by q / sqrt(sum(q^2) + 1e-6)",
                        .default_text = "false",
                        .samples = {"true"},
                        .aliases = {"use_qk_l2norm_in_kernel", "use_qk_l2norm"}});
  op.options.push_back({.name = "use_k_l2norm",
                        .summary = "replaces k by k / sqrt(sum(k^2) + 1e-6)",
                        .default_text = "false",
                        .samples = {"true"},
                        .aliases = {"use_qk_l2norm_in_kernel", "use_qk_l2norm"}});
}

void add_gate(Operator& op, Rule rule, Gate gate) {
  const std::string name = gate_name(rule);
  const auto with_channels = [&](std::vector<std::string> axes) {
    if (gate == Gate::per_channel) axes.emplace_back(rule == Rule::oja ? "V" : "K");
    return axes;
  };
  std::vector<std::string> aliases = {"gate", "a", "log_decay"};
  if (gate == Gate::per_channel) aliases.insert(aliases.begin(), rule == Rule::oja ? "g" : "gk");
  op.type_keys.push_back({"gate_dtype", {"fp32", "dtype"}});
  op.inputs.push_back({.name = name,
                       .axes = with_channels({"B", "T", "HV"}),
                       .role = Role::gate,
                       .type = "gate_dtype",
                       .presence = Presence::usual,
                       .neutral = 0,
                       .raw_when = "A_log",
                       .finite = false,
                       .aliases = aliases});
  op.inputs.push_back({.name = "A_log",
                       .axes = {"HV"},
                       .role = Role::gate_rate,
                       .type = "fp32",
                       .presence = Presence::rare,
                       .needs = {name},
                       .aliases = {"a_log"}});
  op.inputs.push_back({.name = "dt_bias",
                       .axes = with_channels({"HV"}),
                       .role = Role::gate_bias,
                       .type = "fp32",
                       .presence = Presence::rare,
                       .neutral = 0,
                       .needs = {"A_log"}});
  op.options.push_back({.name = "lower_bound",
                        .kind = OptionKind::real,
                        .summary = "the raw gate becomes lower_bound sigmoid(exp(A_log) (g + dt_bias))",
                        .samples = {"-5", "-0.25"},
                        .needs = {"A_log"}});
}

void add_state(Operator& op, const StateSpec& state) {
  const auto with = [](std::vector<std::string> usual, const std::vector<std::string>& own) {
    usual.insert(usual.end(), own.begin(), own.end());
    return usual;
  };
  op.inputs.push_back({.name = "initial_state",
                       .axes = state.axes,
                       .role = Role::state,
                       .type = state.like.empty() ? "fp32" : "dtype",
                       .presence = Presence::usual,
                       .neutral = 0,
                       .aliases = with({"h0", "initial_state_source", "state", "ssm_state", "initial_states"},
                                       state.aliases)});
  op.inputs.push_back(offsets_input());
  op.inputs.push_back(
      {.name = "state_indices",
       .axes = {"N"},
       .role = Role::slots,
       .type = "index_dtype",
       .presence = Presence::rare,
       .needs = {"initial_state", "output_final_state"},
       .aliases = with({"ssm_state_indices", "initial_state_indices", "cache_indices"}, state.slot_aliases)});
  op.outputs.push_back({.name = "final_state",
                        .axes = state.axes,
                        .type = state.like.empty() ? "fp32" : state.like,
                        .when = "output_final_state",
                        .causal = false,
                        .resumes = "initial_state",
                        .linear_in = op.outputs.front().linear_in,
                        .aliases = {"ht", "last_recurrent_state", "output_state", "final_states"}});
  op.options.push_back({.name = "output_final_state",
                        .summary = "also returns the state after each sequence's last token",
                        .default_text = "true",
                        .samples = {"false"},
                        .aliases = {"return_final_states"}});
  op.forward_only_when = "state_indices";
}

void add_matrix_state(Operator& op, Rule rule) {
  op.outputs.push_back({.name = "o",
                        .axes = {"B", "T", op.wide_heads, "V"},
                        .type = "v",
                        .linear_in = {rule == Rule::oja ? "k" : "v", "initial_state"},
                        .aliases = {"out", "output", "core_attn_out"}});
  add_state(op, {.axes = {"N", op.wide_heads, "K", "V"}});
  add_serving(op);
}

}  // namespace recurrences

namespace {

using recurrences::Gate;
using recurrences::Rule;

template <Rule kRule, const recurrences::Definition& kDefinition>
constexpr HeadFunctions kRuleFunctions = {
    .oracle = [](const Head<double>& head) { return recurrences::oracle(kRule, kDefinition, head); },
    .complex_forward =
        [](const Head<Complex>& head) { return recurrences::complex_forward(kRule, kDefinition, head); },
    .chunked = [](const Head<double>& head, Tape& tape) { return recurrences::chunked(kRule, head, tape); }};

void add_step(Operator& op, Rule rule) {
  op.type_keys.push_back({"beta_dtype", {"dtype", "fp32"}});
  op.inputs.push_back({.name = "beta",
                       .axes = {"B", "T", "HV"},
                       .role = Role::step,
                       .type = "beta_dtype",
                       .presence = Presence::usual,
                       .neutral = 1,
                       .channel_axis = rule == Rule::oja ? "K" : "",
                       .raw_when = "beta_is_logit",
                       .aliases = {"b"}});
  op.options.push_back({.name = "beta_is_logit",
                        .summary = "beta becomes sigmoid(beta)",
                        .default_text = "false",
                        .samples = {"true"},
                        .needs = {"beta"},
                        .aliases = {"use_beta_sigmoid_in_kernel"}});
  op.options.push_back({.name = "allow_neg_eigval",
                        .summary = "beta becomes 2 sigmoid(beta)",
                        .default_text = "false",
                        .samples = {"true"},
                        .needs = {"beta_is_logit"}});
}

template <Rule kRule, const recurrences::Definition& kDefinition>
Operator recurrence(Operator op, Gate gate) {
  op.head = &kRuleFunctions<kRule, kDefinition>;
  add_tokens(op, kRule);
  if (gate != Gate::none) add_gate(op, kRule, gate);
  if (kRule != Rule::linear) add_step(op, kRule);
  add_matrix_state(op, kRule);
  return op;
}

}  // namespace

const std::vector<Operator>& recurrence_operators() {
  static const std::vector<Operator> all = {
      recurrence<Rule::oja, recurrences::kGatedOjaRule>(
          {"gated_oja_rule", {"oja", "gated_oja"}, "Oja's rule with a gate per value channel"},
          Gate::per_channel),
      recurrence<Rule::delta, recurrences::kDeltaRule>(
          {"delta_rule", {"deltanet"}, "the delta rule, with no gate"}, Gate::none),
      recurrence<Rule::delta, recurrences::kGatedDeltaRule>(
          {"gated_delta_rule", {"gdn", "gated_deltanet"}, "the delta rule with a gate per head"},
          Gate::per_head),
      recurrence<Rule::delta, recurrences::kKda>(
          {"kda", {"kimi_delta_attention"}, "the delta rule with a gate per key channel"}, Gate::per_channel),
      recurrence<Rule::linear, recurrences::kSimpleGla>(
          {"simple_gla", {}, "linear attention with a gate per head"}, Gate::per_head),
      recurrence<Rule::linear, recurrences::kGla>({"gla", {}, "linear attention with a gate per key channel"},
                                                  Gate::per_channel)};
  return all;
}

}  // namespace fla_verify
