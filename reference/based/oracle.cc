#include "reference/based/based.h"

namespace fla_verify::taylor {
namespace {

template <class Scalar>
Vector<Scalar> weights(const Vector<Scalar>& s) {
  return 1.0 + s.array() + s.array().square() / 2.0;
}

template <class Scalar>
Matrices<Scalar> forward(const Head<Scalar>& head) {
  const Matrix<Scalar>&q = head["q"], &k = head["k"], &v = head["v"];
  const double scale = head.call.number("scale");
  const bool use_norm = head.call.holds("use_norm");
  Matrix<Scalar> o(head.length, v.cols()), z(head.length, 1);

  for (Index i = 0; i < head.length; ++i) {
    const Vector<Scalar> s = scale * k.topRows(i + 1).lazyProduct(q.row(i).transpose());
    const Vector<Scalar> a = weights(s);
    z(i) = a.sum();
    o.row(i) = a.transpose() * v.topRows(i + 1);
    if (use_norm) o.row(i) /= z(i) + kEpsilon;
  }
  return {{"o", o}, {"z", z}};
}

// With n_i = sum_j a_ij v_j the numerator, and r_i = 1 / (z_i + 1e-6) under use_norm:
//
//   dn_i  = r_i do_i                 dz_i -= dn_i.o_i   (under use_norm)
//   da_ij = dn_i.v_j + dz_i          ds_ij = (1 + s_ij) da_ij
void add_gradients(const Head<double>& head, Matrices<double>& results) {
  const Matrix<double>&q = head["q"], &k = head["k"], &v = head["v"], &o = results["o"], &z = results["z"];
  const Matrix<double> d_o = head.get_or("do", head.length, v.cols(), 0);
  const Matrix<double> d_z = head.get_or("dz", head.length, 1, 0);
  const double scale = head.call.number("scale");
  const bool use_norm = head.call.holds("use_norm");
  Matrix<double>& dq = results["dq"].setZero(q.rows(), q.cols());
  Matrix<double>& dk = results["dk"].setZero(k.rows(), k.cols());
  Matrix<double>& dv = results["dv"].setZero(v.rows(), v.cols());

  for (Index i = 0; i < head.length; ++i) {
    const Vector<double> s = scale * k.topRows(i + 1) * q.row(i).transpose();
    const Vector<double> dn = d_o.row(i) / (use_norm ? z(i) + kEpsilon : 1.0);
    const double dz = d_z(i) - (use_norm ? dn.dot(o.row(i)) : 0.0);
    const Vector<double> da = (v.topRows(i + 1) * dn).array() + dz;
    const Vector<double> ds = (1 + s.array()) * da.array();
    dq.row(i) = scale * ds.transpose() * k.topRows(i + 1);
    dk.topRows(i + 1).noalias() += scale * ds * q.row(i);
    dv.topRows(i + 1).noalias() += weights(s) * dn.transpose();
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
