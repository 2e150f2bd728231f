// Based (Arora et al. 2024, "Simple Linear Attention Language Models Balance the Recall-Throughput
// Tradeoff"): attention whose weights are the second-order Taylor series of exp. For j <= i,
//
//   s_ij = scale q_i.k_j
//   a_ij = 1 + s_ij + s_ij^2 / 2
//   z_i  = sum_j a_ij
//   o_i  = sum_j a_ij v_j, divided by z_i + 1e-6 if use_norm
#include "reference/operators/based/based.h"

namespace fla_verify::taylor {
namespace {

template <class Scalar>
Matrices<Scalar> forward(const Head<Scalar>& head) {
  const Matrix<Scalar>&q = head["q"], &k = head["k"], &v = head["v"];
  const double scale = head.call.number("scale");
  Matrix<Scalar> o = Matrix<Scalar>::Zero(head.length, v.cols());
  Vector<Scalar> z = Vector<Scalar>::Zero(head.length);

  for_each_query(head.length, [&](Index i, Index first, Index count) {
    const Vector<Scalar> s = scale * k.middleRows(first, count) * q.row(i).transpose();
    const Vector<Scalar> a = 1.0 + s.array() + s.array().square() / 2.0;
    z(i) += a.sum();
    o.row(i).noalias() += a.transpose() * v.middleRows(first, count);
  });
  if (head.call.holds("use_norm")) o.array().colwise() /= z.array() + kEpsilon;
  return {{"o", o}, {"z", z}};
}

// With n_i = sum_j a_ij v_j the numerator, dn_i = do_i. Under use_norm, dn_i = do_i / (z_i + 1e-6) and
// dz_i -= dn_i.o_i. Then
//
//   da_ij = dn_i.v_j + dz_i
//   ds_ij = (1 + s_ij) da_ij
//   dq_i  = scale sum_j ds_ij k_j        dk_j = scale sum_i ds_ij q_i        dv_j = sum_i a_ij dn_i
Matrices<double> backward(const Head<double>& head, const Matrix<double>& o, const Vector<double>& z) {
  const Matrix<double>&q = head["q"], &k = head["k"], &v = head["v"];
  const double scale = head.call.number("scale");
  Matrix<double> dn = head.get_or("do", head.length, v.cols(), 0);
  Vector<double> dz = head.get_or("dz", head.length, 1, 0);
  Matrix<double> dq = Matrix<double>::Zero(head.length, q.cols()), dk = dq;
  Matrix<double> dv = Matrix<double>::Zero(head.length, v.cols());

  if (head.call.holds("use_norm")) {
    dn.array().colwise() /= z.array() + kEpsilon;
    dz -= dn.cwiseProduct(o).rowwise().sum();
  }
  for_each_query(head.length, [&](Index i, Index first, Index count) {
    const Vector<double> s = scale * k.middleRows(first, count) * q.row(i).transpose();
    const Vector<double> a = 1 + s.array() + s.array().square() / 2;
    const Vector<double> da = (v.middleRows(first, count) * dn.row(i).transpose()).array() + dz(i);
    const Vector<double> ds = (1 + s.array()) * da.array();
    dq.row(i).noalias() += scale * ds.transpose() * k.middleRows(first, count);
    dk.middleRows(first, count).noalias() += scale * ds * q.row(i);
    dv.middleRows(first, count).noalias() += a * dn.row(i);
  });
  return {{"dq", dq}, {"dk", dk}, {"dv", dv}};
}

}  // namespace

Matrices<double> oracle(const Head<double>& head) {
  Matrices<double> results = forward(head);
  if (head.call.backward()) results.merge(backward(head, results["o"], results["z"]));
  return results;
}

Matrices<Complex> complex_forward(const Head<Complex>& head) { return forward(head); }

}  // namespace fla_verify::taylor
