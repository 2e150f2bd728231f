// Gated linear attention (Yang et al. 2023, "Gated Linear Attention Transformers with Hardware-Efficient
// Training"), with a gate for each key channel. For each token:
//
//   S <- diag(exp g) S       forget
//   S <- S + k v^T           write
//   o  = scale S^T q         read after writing
#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {
namespace gla {

template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, double scale, Matrix<Scalar>& S) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<Scalar> a = g.array().exp();
  S = a.asDiagonal() * S;
  S.noalias() += k * v.transpose();
  return scale * S.transpose() * q;
}

// The same steps, last first:
//
//   read      dq = scale S_after do          dS += scale q do^T
//   write     dk = dS v                      dv = dS^T k
//   forget    dS <- diag(exp g) dS           dg = the row sums of dS * S_before, element by element
Token<double> backward(const Token<double>& token, double scale, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [q, k, v, g, beta] = token;
  const Vector<double> a = g.array().exp();

  Token<double> d;
  auto& [dq, dk, dv, dg, dbeta] = d;
  dq = scale * S_after * d_o;
  dS.noalias() += scale * q * d_o.transpose();

  dk = dS * v;
  dv = dS.transpose() * k;

  dS = a.asDiagonal() * dS;
  dg = dS.cwiseProduct(S_before).rowwise().sum();
  return d;
}

}  // namespace gla

const Definition kGla = {gla::forward<double>, gla::forward<Complex>, gla::backward};

}  // namespace fla_verify::recurrences
