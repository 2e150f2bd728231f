// The names are those of mamba_ssm's mamba_chunk_scan_combined. Its groups are H, its heads HV, its head
// dimension V and its state dimension K.
#include "reference/recurrences/spec.h"

#include "reference/core/serving.h"
#include "reference/operators/mamba2/mamba2.h"

namespace fla_verify {
namespace {

std::vector<InputSpec> inputs() {
  const std::vector<std::string> keys = {"B", "T", "H", "K"}, values = {"B", "T", "HV", "V"};
  return {{.name = "x", .axes = values, .role = Role::value, .aliases = {"hidden_states"}},
          {.name = "dt",
           .axes = {"B", "T", "HV"},
           .role = Role::positive,
           .type = "dt_dtype",
           .raw_when = "dt_softplus",
           .aliases = {"delta"}},
          {.name = "A", .axes = {"HV"}, .role = Role::gate, .type = "fp32"},
          {.name = "B", .axes = keys, .role = Role::key},
          {.name = "C", .axes = keys, .role = Role::query},
          {.name = "D",
           .axes = {"HV"},
           .type = "fp32",
           .presence = Presence::usual,
           .neutral = 0,
           .channel_axis = "V"},
          {.name = "z", .axes = values, .role = Role::value, .presence = Presence::rare},
          {.name = "dt_bias",
           .axes = {"HV"},
           .role = Role::gate_bias,
           .type = "fp32",
           .presence = Presence::rare,
           .neutral = 0,
           .needs = {"dt_softplus"},
           .aliases = {"delta_bias"}}};
}

std::vector<OptionSpec> options() {
  return {{.name = "dt_softplus",
           .summary = "dt becomes softplus(dt + dt_bias)",
           .default_text = "false",
           .samples = {"true"},
           .aliases = {"delta_softplus"}},
          {.name = "dt_min",
           .kind = OptionKind::real,
           .summary = "a smaller step is raised to this",
           .default_text = "0",
           .samples = {"0.3", "0.01"},
           .aliases = {"dt_limit"}},
          {.name = "dt_max",
           .kind = OptionKind::real,
           .summary = "a larger step is lowered to this",
           .samples = {"1.3"},
           .aliases = {"dt_limit"}},
          {.name = "chunk_size",
           .kind = OptionKind::integer,
           .summary = "the kernel's chunk, which changes no result",
           .default_text = "256",
           .samples = {"64"}}};
}

}  // namespace

const Operator& mamba2() {
  static constexpr HeadFunctions kFunctions = {ssd::oracle<double>, ssd::oracle<Complex>, ssd::chunked};
  static const Operator described = [] {
    Operator op = {.name = "mamba2",
                   .aliases = {"ssd", "mamba_chunk_scan"},
                   .summary = "Mamba-2's state space model, with one decay rate for each head",
                   .wide_heads = "HV",
                   .sizes = {{"K", "the state dimension: the width of B and C", 64, 256},
                             {"V", "the head dimension: the width of x", 64, 256}},
                   .type_keys = {{"dt_dtype", {"dtype", "fp32"}}},
                   .inputs = inputs(),
                   .outputs = {{.name = "out",
                                .axes = {"B", "T", "HV", "V"},
                                .type = "x",
                                .linear_in = {"x", "initial_state"},
                                .aliases = {"y", "o", "output", "scan_output"}}},
                   .options = options(),
                   .head = &kFunctions};
    recurrences::add_state(op, {.axes = {"N", "HV", "V", "K"}, .slot_aliases = {"state_batch_indices"}});
    add_serving(op);
    return op;
  }();
  return described;
}

}  // namespace fla_verify
