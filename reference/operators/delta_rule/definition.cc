// The delta rule (Yang et al. 2024, "Parallelizing Linear Transformers with the Delta Rule over Sequence
// Length"). For each token:
//
//   e  = v - S^T k           what S gets wrong about k
//   S <- S + beta k e^T      correct it
//   o  = scale S^T q         read after writing
#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {
namespace delta_rule {

template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, double scale, Matrix<Scalar>& S) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<Scalar> e = v - S.transpose() * k;
  S.noalias() += beta(0) * k * e.transpose();
  return scale * S.transpose() * q;
}

// The same steps, last first:
//
//   read      dq = scale S_after do          dS += scale q do^T
//   correct   dbeta = k^T dS e               de = beta dS^T k      dk = beta dS e
//   compare   dv = de                        dk -= S_before de     dS -= k de^T
Token<double> backward(const Token<double>& token, double scale, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<double> e = v - S_before.transpose() * k;

  Token<double> d;
  auto& [dq, dk, dv, dg, dbeta] = d;
  dq = scale * S_after * d_o;
  dS.noalias() += scale * q * d_o.transpose();

  const Vector<double> dS_k = dS.transpose() * k;
  dbeta = dS_k.transpose() * e;
  const Vector<double> de = beta(0) * dS_k;
  dk = beta(0) * dS * e;

  dv = de;
  dk -= S_before * de;
  dS.noalias() -= k * de.transpose();
  return d;
}

}  // namespace delta_rule

const Definition kDeltaRule = {delta_rule::forward<double>, delta_rule::forward<Complex>,
                               delta_rule::backward};

}  // namespace fla_verify::recurrences
