// Oja's rule with a gate g, the input `gv`, for each value channel. beta has an element for each key channel;
// where the call gives one for the head, they are all equal. For each token:
//
//   S <- S diag(exp g)       forget
//   e  = k - S v             what S gets wrong about v
//   u  = diag(beta) e
//   S <- S + u v^T           correct it
//   o  = scale S^T q         read after writing
#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {
namespace gated_oja_rule {

template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, double scale, Matrix<Scalar>& S) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<Scalar> a = g.array().exp();
  S = S * a.asDiagonal();
  const Vector<Scalar> e = k - S * v;
  const Vector<Scalar> u = beta.asDiagonal() * e;
  S.noalias() += u * v.transpose();
  return scale * S.transpose() * q;
}

// The same steps, last first, with a = exp(g), and * taken element by element:
//
//   read      dq = scale S_after do          dS += scale q do^T
//   correct   du = dS v                      dv = dS^T u                     dbeta = du * e    de = beta * du
//   compare   dk = de                        dv -= diag(a) S_before^T de     dS -= de v^T
//   forget    dS <- dS diag(a)               dg = the column sums of dS * S_before
Token<double> backward(const Token<double>& token, double scale, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<double> a = g.array().exp();
  const Vector<double> e = k - S_before * a.cwiseProduct(v);
  const Vector<double> u = beta.cwiseProduct(e);

  Token<double> d;
  auto& [dq, dk, dv, dg, dbeta] = d;
  dq = scale * S_after * d_o;
  dS.noalias() += scale * q * d_o.transpose();

  const Vector<double> du = dS * v;
  dv = dS.transpose() * u;
  dbeta = du.cwiseProduct(e);
  const Vector<double> de = beta.cwiseProduct(du);

  dk = de;
  dv -= a.cwiseProduct(S_before.transpose() * de);
  dS.noalias() -= de * v.transpose();

  dS = dS * a.asDiagonal();
  dg = dS.cwiseProduct(S_before).colwise().sum();
  return d;
}

}  // namespace gated_oja_rule

const Definition kGatedOjaRule = {gated_oja_rule::forward<double>, gated_oja_rule::forward<Complex>,
                                  gated_oja_rule::backward};

}  // namespace fla_verify::recurrences
