#include <numeric>

#include "reference/operators/solve_tril/solve_tril.h"

namespace fla_verify {
namespace {

// A_ij = beta_i k_i . k_j, as the delta rule forms it, so that the inverse stays bounded.
Tensors derive_products(const Call& call, const Draw& draw) {
  constexpr int64_t kKeyWidth = 32;
  const int64_t B = call.size("B"), T = call.size("T"), H = call.size("H"), C = call.size("C");
  const std::vector<double> k = draw("k", Role::written_key, {B, T, H, kKeyWidth}).values();
  const std::vector<double> beta = draw("beta", Role::step, {B, T, H}).values();
  std::vector<double> A = draw("unread", Role::plain, {B, T, H, C}).values();
  for (const Sequence& sequence : call.sequences()) {
    for (int64_t t = 0; t < sequence.length(); ++t) {
      for (int64_t h = 0; h < H; ++h) {
        const int64_t row = (sequence.batch * T + sequence.begin + t) * H + h, i = t % C;
        for (int64_t j = 0; j < i; ++j) {
          const double *later = &k[row * kKeyWidth], *earlier = &k[(row - (i - j) * H) * kKeyWidth];
          A[row * C + j] = beta[row] * std::inner_product(later, later + kKeyWidth, earlier, 0.0);
        }
      }
    }
  }
  return {{"A", Tensor(DType::fp64, {B, T, H, C}, A)}};
}

constexpr HeadFunctions kFunctions = {triangular::oracle<double>, triangular::oracle<Complex>,
                                      triangular::chunked};

}  // namespace

OptionSpec triangular::output_dtype_option() {
  return {.name = "output_dtype",
          .kind = OptionKind::dtype,
          .summary = "the type in which the output is stored",
          .default_text = "fp32",
          .samples = {"bf16", "fp16"}};
}

const Operator& solve_tril() {
  static const Operator op = {
      .name = "solve_tril",
      .summary = "the inverse of I + A for each chunk, where A is strictly lower triangular",
      .sizes = {{"C", "the tokens in a chunk", 64, 64, {16, 32, 64}}},
      .inputs = {{.name = "A", .axes = {"B", "T", "H", "C"}, .role = Role::derived}, offsets_input()},
      .outputs = {{.name = "A_inv", .axes = {"B", "T", "H", "C"}, .type = "output_dtype", .aliases = {"Ai"}}},
      .options = {triangular::output_dtype_option()},
      .derive = derive_products,
      .derived_from = {Role::written_key, Role::step},
      .head = &kFunctions};
  return op;
}

}  // namespace fla_verify
