// Gated DeltaNet 2: the delta rule with a gate for each key channel, in which beta is split into an erase
// gate b on the key's channels and a write gate w on the value's. With * element by element, for each token:
//
//   S <- diag(exp g) S              forget
//   u  = w * v - S^T (b * k)        what to write, less what to erase
//   S <- S + k u^T                  write
//   o  = scale S^T q                read after writing
#include "reference/operators/gdn2/gdn2.h"
#include "reference/recurrences/recurrence.h"

namespace fla_verify::erase_write {
namespace {

template <class Scalar>
using Token = recurrences::Vectors<Scalar, 6>;

// q has its scale.
template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, Matrix<Scalar>& S) {
  const auto& [q, k, v, g, b, w] = token;
  const Vector<Scalar> a = g.array().exp();
  S = a.asDiagonal() * S;
  const Vector<Scalar> u = w.cwiseProduct(v) - S.transpose() * b.cwiseProduct(k);
  S.noalias() += k * u.transpose();
  return S.transpose() * q;
}

// The same steps, last first, with a = exp(g) and e = b * k:
//
//   read      dq = S_after do        dS += q do^T
//   write     dk = dS u              du = dS^T k
//   compare   dv = w * du            dw = v * du         de = -diag(a) S_before du        dS -= e du^T
//   forget    dS <- diag(a) dS       dg = the row sums of dS * S_before
Token<double> backward(const Token<double>& token, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [q, k, v, g, b, w] = token;
  const Vector<double> a = g.array().exp(), e = b.cwiseProduct(k);
  const Vector<double> u = w.cwiseProduct(v) - S_before.transpose() * a.cwiseProduct(e);

  const Vector<double> dq = S_after * d_o;
  dS.noalias() += q * d_o.transpose();

  const Vector<double> du = dS.transpose() * k, de = -a.cwiseProduct(S_before * du);
  const Vector<double> dk = dS * u + b.cwiseProduct(de);
  dS.noalias() -= e * du.transpose();

  dS = a.asDiagonal() * dS;
  const Vector<double> dg = dS.cwiseProduct(S_before).rowwise().sum();
  return {dq, dk, w.cwiseProduct(du), dg, k.cwiseProduct(de), v.cwiseProduct(du)};
}

}  // namespace

// The l2 norms and the raw gate are those of the other delta rules.
template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  using recurrences::Rule;
  const double scale = head.call.number("scale");
  const Index K = head.call.size("K"), V = head.call.size("V");
  const recurrences::Tokens<Scalar> in = activate(Rule::delta, head);
  const std::array<Matrix<Scalar>, 6> inputs{scale * in.q, in.k, in.v, in.g, head["b"], head["w"]};
  recurrences::TokenLoop loop(head, inputs, forward<Scalar>);
  Matrices<Scalar> results;
  results["o"] = loop.outputs(results["final_state"] = head.get_or("initial_state", K, V, 0));
  if constexpr (std::is_same_v<Scalar, double>) {
    if (!head.call.backward()) return results;
    Matrix<double>& dS = results["dinitial_state"] = head.get_or("dfinal_state", K, V, 0);
    const auto [dq, dk, dv, dg, db, dw] = loop.gradients(backward, head.get_or("do", head.length, V, 0), dS);
    results.insert({{"db", db}, {"dw", dw}});
    results.merge(activate_backward(Rule::delta, head, in, {.q = scale * dq, .k = dk, .v = dv, .g = dg}));
  }
  return results;
}

template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::erase_write
