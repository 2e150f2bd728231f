// Linear attention with one gate for each head, as in Mamba-2 and RetNet. For each token:
//
//   S <- exp(g) S            forget
//   S <- S + k v^T           write
//   o  = scale S^T q         read after writing
#include "reference/recurrences/definition.h"

namespace fla_verify::recurrences {
namespace simple_gla {

template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, double scale, Matrix<Scalar>& S) {
  const auto& [q, k, v, g, beta] = token;
  S *= std::exp(g(0));
  S.noalias() += k * v.transpose();
  return scale * S.transpose() * q;
}

// The same steps, last first:
//
//   read      dq = scale S_after do          dS += scale q do^T
//   write     dk = dS v                      dv = dS^T k
//   forget    dS <- exp(g) dS                dg = the sum of dS * S_before, element by element
Token<double> backward(const Token<double>& token, double scale, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [q, k, v, g, beta] = token;
  Token<double> d;
  auto& [dq, dk, dv, dg, dbeta] = d;
  dq = scale * S_after * d_o;
  dS.noalias() += scale * q * d_o.transpose();

  dk = dS * v;
  dv = dS.transpose() * k;

  dS *= std::exp(g(0));
  dg.setConstant(1, dS.cwiseProduct(S_before).sum());
  return d;
}

}  // namespace simple_gla

const Definition kSimpleGla = {simple_gla::forward<double>, simple_gla::forward<Complex>,
                               simple_gla::backward};

}  // namespace fla_verify::recurrences
