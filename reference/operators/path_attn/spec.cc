#include "reference/operators/path_attn/path_attn.h"

namespace fla_verify {

const Operator& path_attn() {
  static const HeadFunctions head{path::oracle, path::complex_forward, path::chunked};
  static const Operator op{
      .name = "path_attn",
      .aliases = {"path", "parallel_path_attn", "parallel_path_attention"},
      .summary = "softmax attention with accumulated Householder transforms as its position encoding",
      .wide_heads = "HQ",
      .sizes = {{"K", "query and key size", 64, 128}, {"V", "value size", 64, 128}},
      .inputs =
          {{.name = "q", .axes = {"B", "T", "HQ", "K"}, .role = Role::query, .aliases = {"query"}},
           {.name = "k", .axes = {"B", "T", "H", "K"}, .role = Role::key, .aliases = {"key"}},
           {.name = "v", .axes = {"B", "T", "H", "V"}, .role = Role::value, .aliases = {"value"}},
           {.name = "w", .axes = {"B", "T", "H", "K"}, .role = Role::written_key, .type = "fp32"},
           {.name = "beta", .axes = {"B", "T", "H"}, .role = Role::step, .type = "fp32", .aliases = {"b"}},
           {.name = "g",
            .axes = {"B", "T", "HQ"},
            .role = Role::gate,
            .type = "fp32",
            .presence = Presence::usual,
            .neutral = 0,
            .aliases = {"gate", "gk", "log_decay", "log_fgate"}},
           offsets_input()},
      .outputs = {{.name = "o",
                   .axes = {"B", "T", "HQ", "V"},
                   .type = "v",
                   .linear_in = {"v"},
                   .aliases = {"out", "output"}},
                  {.name = "lse",
                   .axes = {"B", "T", "HQ"},
                   .type = "fp32",
                   .cotangent = Presence::rare,
                   .aliases = {"softmax_lse", "logsumexp"}},
                  {.name = "k_cache",
                   .axes = {"B", "T", "H", "K"},
                   .type = "k",
                   .cotangent = Presence::rare,
                   .causal = false,
                   .linear_in = {"k"},
                   .aliases = {"key_cache"}}},
      .options = {scale_option()},
      .quadratic = true,
      .head = &head};
  return op;
}

}  // namespace fla_verify
