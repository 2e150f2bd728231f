// The inverse of a unit lower triangular matrix for each chunk of C tokens. With L the strictly lower part of
// the chunk's rows of A, its rows of A_inv are
//
//   T = (I + L)^-1
#include "reference/operators/solve_tril/solve_tril.h"

namespace fla_verify::triangular {

// Row i of (I + L) T = I says that T_i = e_i - sum over j < i of L_ij T_j.
template <class Scalar>
Matrix<Scalar> invert(const Call& call, const Matrix<Scalar>& A) {
  Matrix<Scalar> A_inv = Matrix<Scalar>::Zero(A.rows(), A.cols());
  for (const Chunk& chunk : own_chunks(call, A.rows())) {
    const auto L = square_of(A, chunk);
    auto T = square_of(A_inv, chunk);
    for (Index i = 0; i < chunk.size; ++i) {
      T(i, i) = 1;
      for (Index j = 0; j < i; ++j) T.row(i).head(j + 1) -= L(i, j) * T.row(j).head(j + 1);
    }
  }
  return A_inv;
}

// dL = the strictly lower part of -T^T dT T^T, which reads dT's strictly lower part alone.
Matrix<double> invert_backward(const Call& call, const Matrix<double>& A_inv, const Matrix<double>& dA_inv) {
  Matrix<double> dA = Matrix<double>::Zero(A_inv.rows(), A_inv.cols());
  for (const Chunk& chunk : own_chunks(call, A_inv.rows())) {
    const Matrix<double> T = square_of(A_inv, chunk);
    const Matrix<double> dT = square_of(dA_inv, chunk).triangularView<Eigen::StrictlyLower>();
    const Matrix<double> dL = -(T.transpose() * dT * T.transpose());
    square_of(dA, chunk).triangularView<Eigen::StrictlyLower>() = dL;
  }
  return dA;
}

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  Matrices<Scalar> results;
  results["A_inv"] = invert(head.call, head["A"]);
  if constexpr (std::is_same_v<Scalar, double>) {
    if (head.call.backward()) results["dA"] = invert_backward(head.call, results["A_inv"], head["dA_inv"]);
  }
  return results;
}

template Matrix<double> invert(const Call&, const Matrix<double>&);
template Matrix<Complex> invert(const Call&, const Matrix<Complex>&);
template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::triangular
