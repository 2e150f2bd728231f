#include "reference/operators/based/based.h"

namespace fla_verify {

const Operator& based() {
  static const HeadFunctions head{taylor::oracle, taylor::complex_forward, taylor::chunked};
  static const Operator op{
      .name = "based",
      .aliases = {"parallel_based", "fused_chunk_based", "chunk_based", "taylor"},
      .summary = "second-order Taylor linear attention",
      .wide_heads = "HQ",
      .sizes = {{"K", "query and key size", 16, 16}, {"V", "value size", 64, 256}},
      .inputs = {{.name = "q", .axes = {"B", "T", "HQ", "K"}, .role = Role::query, .aliases = {"query"}},
                 {.name = "k", .axes = {"B", "T", "H", "K"}, .role = Role::key, .aliases = {"key"}},
                 {.name = "v", .axes = {"B", "T", "H", "V"}, .role = Role::value, .aliases = {"value"}},
                 offsets_input()},
      .outputs = {{.name = "o",
                   .axes = {"B", "T", "HQ", "V"},
                   .type = "v",
                   .linear_in = {"v"},
                   .aliases = {"out", "output"}},
                  {.name = "z",
                   .axes = {"B", "T", "HQ"},
                   .type = "fp32",
                   .cotangent = Presence::rare,
                   .aliases = {"normalizer", "denominator"}}},
      .options = {scale_option(),
                  {.name = "use_norm",
                   .summary = "divide o by z + 1e-6",
                   .default_text = "true",
                   .aliases = {"use_normalize", "normalize"}}},
      .quadratic = true,
      .head = &head};
  return op;
}

}  // namespace fla_verify
