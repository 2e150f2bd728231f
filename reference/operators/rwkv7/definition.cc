// RWKV-7 (Peng et al. 2025, "RWKV-7 'Goose' with Expressive Dynamic State Evolution"), whose transition is
// diagonal plus rank one. The state S is K x V, the transpose of the paper's. For each token:
//
//   u  = S^T a                                 read, before the decay
//   S <- diag(exp w) S + b u^T + k v^T         forget, remove, and write
//   o  = scale S^T r                           read after writing
//
// The layer passes a = -kappa and b = kappa * alpha, for a unit key kappa and learning rates alpha.
#include "reference/operators/rwkv7/rwkv7.h"
#include "reference/recurrences/token_loop.h"

namespace fla_verify::dplr {
namespace {

template <class Scalar>
using Token = recurrences::Vectors<Scalar, 6>;

// r has its scale.
template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, Matrix<Scalar>& S) {
  const auto& [r, w, k, v, a, b] = token;
  const Vector<Scalar> decay = w.array().exp(), u = S.transpose() * a;
  S = decay.asDiagonal() * S;
  S.noalias() += b * u.transpose() + k * v.transpose();
  return S.transpose() * r;
}

// The same steps, last first, with * element by element:
//
//   read     dr = S_after do               dS += r do^T
//   write    dk = dS v                     dv = dS^T k
//   remove   db = dS u                     du = dS^T b
//   forget   dS <- diag(exp w) dS          dw = the row sums of dS * S_before
//   read     da = S_before du              dS += a du^T
Token<double> backward(const Token<double>& token, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& d_o, Matrix<double>& dS) {
  const auto& [r, w, k, v, a, b] = token;
  const Vector<double> decay = w.array().exp(), u = S_before.transpose() * a;

  const Vector<double> dr = S_after * d_o;
  dS.noalias() += r * d_o.transpose();

  const Vector<double> dk = dS * v, dv = dS.transpose() * k;
  const Vector<double> db = dS * u, du = dS.transpose() * b;

  dS = decay.asDiagonal() * dS;
  const Vector<double> dw = dS.cwiseProduct(S_before).rowwise().sum();

  const Vector<double> da = S_before * du;
  dS.noalias() += a * du.transpose();
  return {dr, dw, dk, dv, da, db};
}

}  // namespace

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  const double scale = head.call.number("scale");
  const Index K = head.call.size("K"), V = head.call.size("V");
  const std::array<Matrix<Scalar>, 6> inputs{scale * head["r"], head["w"], head["k"],
                                             head["v"],         head["a"], head["b"]};
  recurrences::TokenLoop loop(head, inputs, forward<Scalar>);
  Matrices<Scalar> results;
  results["o"] = loop.outputs(results["final_state"] = head.get_or("initial_state", K, V, 0));
  if constexpr (std::is_same_v<Scalar, double>) {
    if (!head.call.backward()) return results;
    Matrix<double>& dS = results["dinitial_state"] = head.get_or("dfinal_state", K, V, 0);
    const auto [dr, dw, dk, dv, da, db] = loop.gradients(backward, head.get_or("do", head.length, V, 0), dS);
    results.insert({{"dr", scale * dr}, {"dw", dw}, {"dk", dk}, {"dv", dv}, {"da", da}, {"db", db}});
  }
  return results;
}

template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::dplr
