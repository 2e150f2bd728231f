#include "reference/based/based.h"
#include "reference/core/causal_tiles.h"

namespace fla_verify::taylor {
namespace {

constexpr int kBlockTokens = 32;

template <class Scalar>
Matrix<Scalar> weights(const Matrix<Scalar>& s) {
  return 1.0 + s.array() + s.array().square() / 2.0;
}

template <class Scalar>
Matrices<Scalar> forward(const Head<Scalar>& head) {
  const Matrix<Scalar> q = head.call.number("scale") * head["q"], &k = head["k"], &v = head["v"];
  Matrices<Scalar> results;
  Matrix<Scalar>& o = results["o"].setZero(head.length, v.cols());
  Matrix<Scalar>& z = results["z"].setZero(head.length, 1);

  for (const Chunk& block : chunks_of(head.length, {.chunk = kBlockTokens})) {
    for (const auto& [i, j] : causal_tiles(block, kBlockTokens)) {
      const Matrix<Scalar> a = weights<Scalar>(rows_in(q, i) * rows_in(k, j).transpose());
      rows_in(z, i) += a.rowwise().sum();
      rows_in(o, i).noalias() += a * rows_in(v, j);
    }
  }
  if (head.call.holds("use_norm")) o.array().colwise() /= z.col(0).array() + kEpsilon;
  return results;
}

// With n_i = sum_j a_ij v_j the numerator, and r_i = 1 / (z_i + 1e-6) under use_norm:
//
//   dn_i  = r_i do_i                 dz_i -= dn_i.o_i   (under use_norm)
//   da_ij = dn_i.v_j + dz_i          ds_ij = (1 + s_ij) da_ij
void add_gradients(const Head<double>& head, Matrices<double>& results) {
  const Matrix<double>&q = head["q"], &k = head["k"], &v = head["v"], &o = results["o"], &z = results["z"];
  const double scale = head.call.number("scale");
  Matrix<double> dn = head.get_or("do", head.length, v.cols(), 0);
  Vector<double> dz = head.get_or("dz", head.length, 1, 0);
  if (head.call.holds("use_norm")) {
    dn.array().colwise() /= z.col(0).array() + kEpsilon;
    dz -= dn.cwiseProduct(o).rowwise().sum();
  }
  Matrix<double>& dq = results["dq"].setZero(q.rows(), q.cols());
  Matrix<double>& dk = results["dk"].setZero(k.rows(), k.cols());
  Matrix<double>& dv = results["dv"].setZero(v.rows(), v.cols());

  for (const Chunk& block : chunks_of(head.length, {.chunk = kBlockTokens})) {
    for (const auto& [i, j] : causal_tiles(block, kBlockTokens)) {
      const Matrix<double> s = scale * rows_in(q, i) * rows_in(k, j).transpose();
      const Matrix<double> da = (rows_in(dn, i) * rows_in(v, j).transpose()).colwise() + rows_in(dz, i);
      const Matrix<double> ds = scale * (1 + s.array()) * da.array();
      rows_in(dq, i).noalias() += ds * rows_in(k, j);
      rows_in(dk, j).noalias() += ds.transpose() * rows_in(q, i);
      rows_in(dv, j).noalias() += weights(s).transpose() * rows_in(dn, i);
    }
  }
}

}  // namespace

Matrices<double> oracle(const Head<double>& head) {
  Matrices<double> results = forward(head);
  if (head.call.backward()) add_gradients(head, results);
  return results;
}

Matrices<Complex> complex_forward(const Head<Complex>& head) { return forward(head); }

}  // namespace fla_verify::taylor
