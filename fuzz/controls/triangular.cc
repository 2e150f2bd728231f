// scaled_dot_kkt and solve_tril.
#include <cmath>

#include "fuzz/controls/head.h"

namespace fla_verify::controls {

Matrices solve_tril(const Head& head) {
  const Matrix& A = head["A"];
  const int64_t C = A.columns;
  Matrices results{{"A_inv", A}, {"dA", A}};
  for (int64_t first = 0; first < A.rows; first += C) {
    const Matrix T = unit_lower_inverse(rows_of(A, first, C));
    put_rows(results["A_inv"], first, T);
    if (!head.backward) continue;
    const Matrix dT = lower(rows_of(head["dA_inv"], first, C), -1);
    put_rows(results["dA"], first, lower(-1 * matmul(transposed(T), matmul(dT, transposed(T))), -1));
  }
  return results;
}

Matrices scaled_dot_kkt(const Head& head) {
  const Matrix &k = head["k"], &beta = head["beta"];
  const int64_t T = k.rows, K = k.columns, C = std::lround(head.options.at("chunk_size"));
  const Matrix g = head.get_or("g", T, 1);
  Matrix decay(T, C), products(T, C);
  for (int64_t i = 0; i < T; ++i) {
    float gates = 0;
    for (int64_t j = i - 1; j >= i / C * C; --j) {
      decay[i][j % C] = std::exp(gates += g[j + 1][0]);
      products[i][j % C] = dot(k[i], k[j], K) * decay[i][j % C];
    }
  }
  Head solve = head;
  solve.tensors["A"] = products * beta;
  Matrices results = head.flag("invert") ? solve_tril(solve) : Matrices{{"dA", head.get_or("dA", T, C)}};
  const Matrix &A = results["A"] = solve["A"], &dA = results["dA"];
  if (!head.backward) return results;

  results["dbeta"] = row_sums(dA * products);
  Matrix &dk = results["dk"] = Matrix(T, K), &dg = results["dg"] = Matrix(T, 1);
  for (int64_t i = 0; i < T; ++i) {
    float d_gates = 0;
    for (int64_t j = i / C * C; j < i; ++j) {
      const float d_product = dA[i][j % C] * beta[i][0] * decay[i][j % C];
      add_scaled(dk[i], d_product, k[j], K);
      add_scaled(dk[j], d_product, k[i], K);
      dg[j + 1][0] += d_gates += dA[i][j % C] * A[i][j % C];
    }
  }
  return results;
}

}  // namespace fla_verify::controls
