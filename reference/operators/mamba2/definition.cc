// Mamba-2's state space model (Dao and Gu 2024, "Transformers are SSMs"). The state S is V x K, and each head
// has one number A <= 0. For each token:
//
//   dt <- softplus(dt + dt_bias), if asked, and then clamped to [dt_min, dt_max]
//   S  <- exp(dt A) S + dt x B^T
//   y   = S C + D x
//   out = y silu(z), or y if there is no z
#include "reference/operators/activations.h"
#include "reference/operators/mamba2/mamba2.h"
#include "reference/recurrences/token_loop.h"

namespace fla_verify::ssd {
namespace {

template <class Scalar>
using Token = recurrences::Vectors<Scalar, 6>;

template <class Scalar>
Vector<Scalar> forward(const Token<Scalar>& token, Matrix<Scalar>& S) {
  const auto& [x, dt, A, B, C, D] = token;
  S *= std::exp(dt(0) * A(0));
  S.noalias() += dt(0) * x * B.transpose();
  return S * C + D.cwiseProduct(x);
}

// The same steps, last first, with g = dt A and * element by element:
//
//   read     dC = S_after^T dy       dD = x * dy             dx = D * dy         dS += dy C^T
//   write    dB = dt dS^T x          dx += dt dS B           ddt = x^T dS B
//   forget   dS <- exp(g) dS         dg = sum(dS * S_before)     dA = dt dg      ddt += A dg
Token<double> backward(const Token<double>& token, const Matrix<double>& S_before,
                       const Matrix<double>& S_after, const Vector<double>& dy, Matrix<double>& dS) {
  const auto& [x, dt, A, B, C, D] = token;
  const Vector<double> dC = S_after.transpose() * dy, dD = x.cwiseProduct(dy);
  dS.noalias() += dy * C.transpose();

  const Vector<double> dS_B = dS * B, dB = dt(0) * dS.transpose() * x;
  const Vector<double> dx = D.cwiseProduct(dy) + dt(0) * dS_B;

  dS *= std::exp(dt(0) * A(0));
  const double dg = dS.cwiseProduct(S_before).sum();
  return {dx, x.transpose() * dS_B + dg * A, dg * dt, dB, dC, dD};
}

template <class Scalar>
struct Steps {
  Matrix<Scalar> dt, slope;  // the latter by the dt that was given
};

template <class Scalar>
Steps<Scalar> steps_of(const Head<Scalar>& head) {
  Steps<Scalar> steps{head["dt"], Matrix<Scalar>::Ones(head.length, 1)};
  if (head.call.holds("dt_softplus")) {
    const Matrix<Scalar> raw = steps.dt.array() + head.get_or("dt_bias", 1, 1, 0)(0, 0);
    steps = {raw.unaryExpr(&soft_plus<Scalar>), raw.unaryExpr(&logistic<Scalar>)};
  }
  const StepLimits limits(head.call);
  for (Index t = 0; t < head.length; ++t) {
    const double dt = std::real(steps.dt(t, 0));
    if (limits.clamp(dt) != dt) steps.dt(t, 0) = limits.clamp(dt), steps.slope(t, 0) = 0;
  }
  return steps;
}

}  // namespace

// The tokens each get a copy of A, and of D for each channel.
template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  const Index T = head.length, K = head.call.size("K"), V = head.call.size("V");
  const Steps<Scalar> steps = steps_of(head);
  const Matrix<Scalar> D = head.get_or("D", 1, 1, 0);
  const std::array<Matrix<Scalar>, 6> inputs{head["x"], steps.dt,  head["A"].replicate(T, 1),
                                             head["B"], head["C"], D.replicate(T, V / D.cols())};
  recurrences::TokenLoop loop(head, inputs, forward<Scalar>);
  Matrices<Scalar> results;
  const Matrix<Scalar> y = loop.outputs(results["final_state"] = head.get_or("initial_state", V, K, 0));
  Matrix<Scalar> gate = Matrix<Scalar>::Ones(T, V);
  if (head.has("z")) gate = head["z"].unaryExpr(&silu<Scalar>);
  results["out"] = y.cwiseProduct(gate);
  if constexpr (std::is_same_v<Scalar, double>) {
    if (!head.call.backward()) return results;
    const Matrix<double> d_out = head.get_or("dout", T, V, 0);
    if (head.has("z")) results["dz"] = d_out.cwiseProduct(y).cwiseProduct(head["z"].unaryExpr(&silu_slope));
    Matrix<double>& dS = results["dinitial_state"] = head.get_or("dfinal_state", V, K, 0);
    const auto [dx, ddt, dA, dB, dC, dD] = loop.gradients(backward, d_out.cwiseProduct(gate), dS);
    results.insert({{"dx", dx}, {"ddt", ddt.cwiseProduct(steps.slope)}, {"dB", dB}, {"dC", dC}});
    results["ddt_bias"] = results["ddt"].colwise().sum();
    results["dA"] = dA.colwise().sum();
    results["dD"] = dD.colwise().sum();
    if (D.cols() == 1) results["dD"].setConstant(1, 1, dD.sum());
  }
  return results;
}

template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::ssd
