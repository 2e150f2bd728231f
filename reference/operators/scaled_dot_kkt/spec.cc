#include "reference/operators/scaled_dot_kkt/scaled_dot_kkt.h"

namespace fla_verify {

const Operator& scaled_dot_kkt() {
  static constexpr HeadFunctions kFunctions = {kkt::oracle<double>, kkt::oracle<Complex>, kkt::chunked};
  static const Operator op = {
      .name = "scaled_dot_kkt",
      .aliases = {"kkt", "chunk_scaled_dot_kkt"},
      .summary = "the decayed products of each chunk's keys, which the delta rules invert",
      .wide_heads = "HV",
      .sizes = {{"K", "the width of keys", 64, 256},
                {"C", "the tokens in a chunk", 64, 64, {16, 32, 64}, "chunk_size"}},
      .type_keys = {{"gate_dtype", {"fp32", "dtype"}}, {"beta_dtype", {"dtype", "fp32"}}},
      .inputs =
          {{.name = "k", .axes = {"B", "T", "H", "K"}, .role = Role::written_key, .aliases = {"key", "keys"}},
           {.name = "beta",
            .axes = {"B", "T", "HV"},
            .role = Role::step,
            .type = "beta_dtype",
            .aliases = {"b"}},
           {.name = "g",
            .axes = {"B", "T", "HV"},
            .role = Role::gate,
            .type = "gate_dtype",
            .presence = Presence::usual,
            .neutral = 0,
            .finite = false,
            .aliases = {"gate", "log_decay"}},
           offsets_input()},
      .outputs = {{.name = "A", .axes = {"B", "T", "HV", "C"}, .type = "output_dtype", .when = "!invert"},
                  {.name = "A_inv",
                   .axes = {"B", "T", "HV", "C"},
                   .type = "output_dtype",
                   .when = "invert",
                   .aliases = {"Ai"}}},
      .options = {{.name = "chunk_size",
                   .kind = OptionKind::integer,
                   .summary = "the tokens in a chunk",
                   .default_text = "64",
                   .samples = {"16", "32"},
                   .aliases = {"BT"}},
                  triangular::output_dtype_option(),
                  {.name = "invert",
                   .summary = "returns A_inv, the inverse of I + A for each chunk, in place of A",
                   .default_text = "false",
                   .samples = {"true"}}},
      .head = &kFunctions};
  return op;
}

}  // namespace fla_verify
