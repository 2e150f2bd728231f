// Kimi delta attention (Kimi Team 2025, "Kimi Linear"): the delta rule with a gate for each key channel. For
// each token:
//
//   S <- diag(exp g) S       forget
//   e  = v - S^T k           what S gets wrong about k
//   S <- S + beta k e^T      correct it
//   o  = scale S^T q         read after writing
#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {
namespace kda {

template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, double scale, Matrix<Scalar>& S) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<Scalar> a = g.array().exp();
  S = a.asDiagonal() * S;
  const Vector<Scalar> e = v - S.transpose() * k;
  S.noalias() += beta(0) * k * e.transpose();
  return scale * S.transpose() * q;
}

// The same steps, last first, with a = exp(g):
//
//   read      dq = scale S_after do          dS += scale q do^T
//   correct   dbeta = k^T dS e               de = beta dS^T k              dk = beta dS e
//   compare   dv = de                        dk -= diag(a) S_before de     dS -= k de^T
//   forget    dS <- diag(a) dS               dg = the row sums of dS * S_before, element by element
Token<double> backward(const Token<double>& token, double scale, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<double> a = g.array().exp();
  const Vector<double> e = v - S_before.transpose() * a.cwiseProduct(k);

  Token<double> d;
  auto& [dq, dk, dv, dg, dbeta] = d;
  dq = scale * S_after * d_o;
  dS.noalias() += scale * q * d_o.transpose();

  const Vector<double> dS_k = dS.transpose() * k;
  dbeta = dS_k.transpose() * e;
  const Vector<double> de = beta(0) * dS_k;
  dk = beta(0) * dS * e;

  dv = de;
  dk -= a.cwiseProduct(S_before * de);
  dS.noalias() -= k * de.transpose();

  dS = a.asDiagonal() * dS;
  dg = dS.cwiseProduct(S_before).rowwise().sum();
  return d;
}

}  // namespace kda

const Definition kKda = {kda::forward<double>, kda::forward<Complex>, kda::backward};

}  // namespace fla_verify::recurrences
