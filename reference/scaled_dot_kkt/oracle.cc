#include "reference/scaled_dot_kkt/scaled_dot_kkt.h"

namespace fla_verify::kkt {
namespace {

// Calls visit(i, j, j's column in A, k_i . k_j, the decay from j to i) for each pair of tokens j < i of a
// chunk, with j falling for each i.
template <class Scalar, class Visit>
void for_each_pair(const Head<Scalar>& head, Visit visit) {
  const Matrix<Scalar>& k = head["k"];
  const Matrix<Scalar> g = head.get_or("g", head.length, 1, 0);
  const Index C = head.call.size("C");
  for (Index i = 0; i < head.length; ++i) {
    Scalar gates = 0;
    for (Index j = i - 1, first = i - i % C; j >= first; --j) {
      gates += g(j + 1, 0);
      visit(i, j, j - first, k.row(i).cwiseProduct(k.row(j)).sum(), std::exp(gates));
    }
  }
}

// Each A_ij is a product of beta_i, k_i . k_j, and exp(g_t) for every j < t <= i.
void add_gradients(const Head<double>& head, const Matrix<double>& dA, Matrices<double>& results) {
  const Matrix<double>&k = head["k"], &beta = head["beta"];
  Matrix<double>& dk = results["dk"].setZero(k.rows(), k.cols());
  Matrix<double>& dbeta = results["dbeta"].setZero(head.length, 1);
  Matrix<double>& dg = results["dg"].setZero(head.length, 1);
  for_each_pair(head, [&](Index i, Index j, Index column, double product, double decay) {
    const double d_product = dA(i, column) * beta(i, 0) * decay;
    dk.row(i) += d_product * k.row(j);
    dk.row(j) += d_product * k.row(i);
    dbeta(i, 0) += dA(i, column) * product * decay;
    Eigen::Map<Eigen::ArrayXd>(&dg(j + 1, 0), i - j) += d_product * product;
  });
}

}  // namespace

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  const Call& call = head.call;
  const Matrix<Scalar>& beta = head["beta"];
  Matrices<Scalar> results;
  Matrix<Scalar>& A = results["A"].setZero(head.length, call.size("C"));
  for_each_pair(head, [&](Index i, Index /*j*/, Index column, Scalar product, Scalar decay) {
    A(i, column) = beta(i, 0) * product * decay;
  });
  if (call.holds("invert")) results["A_inv"] = triangular::invert(call, A);

  if constexpr (std::is_same_v<Scalar, double>) {
    if (head.has("dA")) add_gradients(head, head["dA"], results);
    if (head.has("dA_inv")) {
      add_gradients(head, triangular::invert_backward(call, results["A_inv"], head["dA_inv"]), results);
    }
  }
  return results;
}

template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::kkt
