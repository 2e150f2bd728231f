// The gated delta rule (Yang et al. 2024, "Gated Delta Networks"). For each token:
//
//   S <- exp(g) S            forget
//   e  = v - S^T k           what S gets wrong about k
//   S <- S + beta k e^T      correct it
//   o  = scale S^T q         read after writing
#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {
namespace gated_delta_rule {

template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, double scale, Matrix<Scalar>& S) {
  const auto& [q, k, v, g, beta] = token;
  S *= std::exp(g(0));
  const Vector<Scalar> e = v - S.transpose() * k;
  S.noalias() += beta(0) * k * e.transpose();
  return scale * S.transpose() * q;
}

// The same steps, last first, with a = exp(g):
//
//   read      dq = scale S_after do          dS += scale q do^T
//   correct   dbeta = k^T dS e               de = beta dS^T k        dk = beta dS e
//   compare   dv = de                        dk -= a S_before de     dS -= k de^T
//   forget    dS <- a dS                     dg = the sum of dS * S_before, element by element
Token<double> backward(const Token<double>& token, double scale, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [q, k, v, g, beta] = token;
  const double a = std::exp(g(0));
  const Vector<double> e = v - a * S_before.transpose() * k;

  Token<double> d;
  auto& [dq, dk, dv, dg, dbeta] = d;
  dq = scale * S_after * d_o;
  dS.noalias() += scale * q * d_o.transpose();

  const Vector<double> dS_k = dS.transpose() * k;
  dbeta = dS_k.transpose() * e;
  const Vector<double> de = beta(0) * dS_k;
  dk = beta(0) * dS * e;

  dv = de;
  dk -= a * S_before * de;
  dS.noalias() -= k * de.transpose();

  dS *= a;
  dg.setConstant(1, dS.cwiseProduct(S_before).sum());
  return d;
}

}  // namespace gated_delta_rule

const Definition kGatedDeltaRule = {gated_delta_rule::forward<double>, gated_delta_rule::forward<Complex>,
                                    gated_delta_rule::backward};

}  // namespace fla_verify::recurrences
