#include <vector>

#include "reference/operators/path_fwd_stage/path_fwd_stage.h"

namespace fla_verify {
namespace {

// Makes a block's transform the product of its tokens' I - beta_t w_t w_t^T, so that it does not grow x:
//
//   w1_t = w_t        w2_t = beta_t (w_t - sum_s (w_t.w_s) w2_s),  over the s < t of its block
Tensors householder_factors(const Call& call, const Draw& draw) {
  const Shape shape = call.tensor("w1").shape();
  const int64_t tokens = shape[1], heads = shape[2], size = shape[3];
  const auto block = static_cast<int64_t>(call.number("block_size"));
  const Tensor w1 = draw("w", Role::written_key, shape);
  const std::vector<double> w = w1.values(),
                            beta = draw("beta", Role::step, {shape[0], tokens, heads}).values();
  std::vector<double> w2(w.size());

  // Rows are numbered as in beta, so one head's tokens lie `heads` apart.
  const auto derive_row = [&](int64_t row, int64_t earlier) {
    const double* w_t = &w[row * size];
    std::vector<double> rest(w_t, w_t + size);
    for (int64_t s = row - earlier * heads; s < row; s += heads) {
      double overlap = 0;
      for (int64_t c = 0; c < size; ++c) overlap += w_t[c] * w[s * size + c];
      for (int64_t c = 0; c < size; ++c) rest[c] -= overlap * w2[s * size + c];
    }
    for (int64_t c = 0; c < size; ++c) w2[row * size + c] = beta[row] * rest[c];
  };
  for (const Sequence& sequence : call.sequences()) {
    for (int64_t t = 0; t < sequence.length(); ++t) {
      const int64_t token = sequence.batch * tokens + sequence.begin + t;
      for (int64_t h = 0; h < heads; ++h) derive_row(token * heads + h, t % block);
    }
  }
  return {{"w1", w1}, {"w2", Tensor(DType::fp64, shape, w2)}};
}

}  // namespace

const Operator& path_fwd_stage() {
  static const HeadFunctions head{path_stage::oracle, path_stage::complex_forward, path_stage::chunked};
  static const Operator op{
      .name = "path_fwd_stage",
      .aliases = {"parallel_path_fwd", "parallel_path_fwd_fn", "path_stage"},
      .summary = "PaTH's pass over earlier blocks, which resumes an online softmax",
      .wide_heads = "HQ",
      .sizes = {{"K", "query and key size", 64, 128}, {"V", "value size", 64, 128}},
      .type_keys = {{"q_dtype", {"dtype", "fp32"}}, {"w_dtype", {"dtype", "fp16"}}},
      .inputs = {{.name = "q",
                  .axes = {"B", "T", "HQ", "K"},
                  .role = Role::query,
                  .type = "q_dtype",
                  .aliases = {"query"}},
                 {.name = "k", .axes = {"B", "T", "H", "K"}, .role = Role::key, .aliases = {"key"}},
                 {.name = "v", .axes = {"B", "T", "H", "V"}, .role = Role::value, .aliases = {"value"}},
                 {.name = "o", .axes = {"B", "T", "HQ", "V"}, .role = Role::value, .type = "fp32"},
                 {.name = "w1", .axes = {"B", "T", "H", "K"}, .role = Role::derived, .type = "w_dtype"},
                 {.name = "w2", .axes = {"B", "T", "H", "K"}, .role = Role::derived, .type = "w_dtype"},
                 {.name = "L", .axes = {"B", "T", "HQ"}, .role = Role::positive, .type = "fp32"},
                 {.name = "M", .axes = {"B", "T", "HQ"}, .role = Role::plain, .type = "fp32"},
                 {.name = "g_cumsum",
                  .axes = {"B", "T", "HQ"},
                  .role = Role::gate_sum,
                  .type = "fp32",
                  .presence = Presence::usual,
                  .neutral = 0},
                 offsets_input()},
      .outputs = {{.name = "o_new",
                   .axes = {"B", "T", "HQ", "V"},
                   .type = "v",
                   .linear_in = {"v", "o"},
                   .aliases = {"out", "output"}},
                  {.name = "L_new", .axes = {"B", "T", "HQ"}, .type = "fp32"}},
      .options = {scale_option(),
                  {.name = "block_size",
                   .kind = OptionKind::integer,
                   .summary = "tokens in a block",
                   .default_text = "64",
                   .samples = {"32"},
                   .aliases = {"BS"}}},
      .has_backward = false,
      .quadratic = true,
      .derive = householder_factors,
      .derived_from = {Role::written_key, Role::step},
      .head = &head};
  return op;
}

}  // namespace fla_verify
