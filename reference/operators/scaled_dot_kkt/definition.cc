// The scaled products of keys within each chunk of C tokens. For tokens j < i of one chunk,
//
//   decay_ij      = exp(g_{j+1} + ... + g_i)
//   A[i, j mod C] = beta_i (k_i.k_j) decay_ij
//
// The rest of A is zero. With `invert`, the output is solve_tril's of that A.
#include "reference/operators/scaled_dot_kkt/scaled_dot_kkt.h"

namespace fla_verify::kkt {
namespace {

template <class Scalar>
Matrix<Scalar> forward(const Head<Scalar>& head) {
  const Matrix<Scalar>&k = head["k"], &beta = head["beta"];
  const Vector<Scalar> g = head.get_or("g", head.length, 1, 0);
  const Index C = head.call.size("C");
  Matrix<Scalar> A = Matrix<Scalar>::Zero(head.length, C);
  for (Index i = 0; i < head.length; ++i) {
    for (Index j = i - i % C; j < i; ++j) {
      const Scalar decay = std::exp(g.segment(j + 1, i - j).sum());
      A(i, j % C) = beta(i) * (k.row(i) * k.row(j).transpose()).value() * decay;
    }
  }
  return A;
}

// Each pair j < i, with d = dA[i, j mod C] decay_ij, adds
//
//   dk_i += d beta_i k_j        dbeta_i += d (k_i.k_j)
//   dk_j += d beta_i k_i        dg_t    += d beta_i (k_i.k_j)   for j < t <= i
Matrices<double> backward(const Head<double>& head, const Matrix<double>& dA) {
  const Matrix<double>&k = head["k"], &beta = head["beta"];
  const Vector<double> g = head.get_or("g", head.length, 1, 0);
  const Index C = head.call.size("C");
  Matrix<double> dk = Matrix<double>::Zero(head.length, k.cols());
  Vector<double> dbeta = Vector<double>::Zero(head.length), dg = dbeta;
  for (Index i = 0; i < head.length; ++i) {
    for (Index j = i - i % C; j < i; ++j) {
      const double d = dA(i, j % C) * std::exp(g.segment(j + 1, i - j).sum());
      const double product = k.row(i).dot(k.row(j));
      dk.row(i) += d * beta(i) * k.row(j);
      dk.row(j) += d * beta(i) * k.row(i);
      dbeta(i) += d * product;
      dg.segment(j + 1, i - j).array() += d * beta(i) * product;
    }
  }
  return {{"dk", dk}, {"dbeta", dbeta}, {"dg", dg}};
}

}  // namespace

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  const Call& call = head.call;
  Matrices<Scalar> results{{"A", forward(head)}};
  if (call.holds("invert")) results["A_inv"] = triangular::invert(call, results["A"]);

  if constexpr (std::is_same_v<Scalar, double>) {
    if (head.has("dA")) results.merge(backward(head, head["dA"]));
    if (head.has("dA_inv"))
      results.merge(backward(head, triangular::invert_backward(call, results["A_inv"], head["dA_inv"])));
  }
  return results;
}

template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::kkt
