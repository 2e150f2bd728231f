// The short convolution before a recurrence: each channel has its own W weights. The state [D, W] holds the
// last W inputs, oldest first. With X the rows of the state's transpose and then those of x, and * element by
// element:
//
//   p_t = bias + sum over w < W of weight_w * X_{t + 1 + w}      the last weight meets token t itself
//   y_t = activation(p_t) + residual_t
//
// The final state is X's last W rows. So no output reads the oldest of a state's W inputs.
#include "reference/operators/activations.h"
#include "reference/operators/causal_conv1d/causal_conv1d.h"

namespace fla_verify::convolution {
namespace {

// dp = dy * activation'(p)        dbias = sum_t dp_t
// dweight_w = sum_t dp_t * X_{t + 1 + w}        dX_{t + 1 + w} += weight_w * dp_t
void add_gradients(const Head<double>& head, const Matrix<double>& X, const Matrix<double>& p,
                   Matrices<double>& results) {
  const Matrix<double>& weight = head["weight"];
  const Index T = head.length, D = weight.rows(), W = weight.cols();
  Matrix<double> dp = results["dresidual"] = head.get_or("dy", T, D, 0);
  if (head.call.holds("activation")) dp = dp.cwiseProduct(p.unaryExpr(&silu_slope));
  results["dbias"] = dp.colwise().sum();

  Matrix<double> dX = Matrix<double>::Zero(W + T, D), dweight(D, W);
  dX.bottomRows(W) = head.get_or("dfinal_state", D, W, 0).transpose();
  for (Index w = 0; w < W; ++w) {
    dweight.col(w) = dp.cwiseProduct(X.middleRows(1 + w, T)).colwise().sum();
    dX.middleRows(1 + w, T) += dp * weight.col(w).asDiagonal();
  }
  results["dweight"] = dweight;
  results["dx"] = dX.bottomRows(T);
  results["dinitial_state"] = dX.topRows(W).transpose();
}

}  // namespace

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  const Matrix<Scalar>& weight = head["weight"];
  const Index T = head.length, D = weight.rows(), W = weight.cols();
  Matrix<Scalar> X(W + T, D);
  X << head.get_or("initial_state", D, W, 0).transpose(), head["x"];

  Matrix<Scalar> p = head.get_or("bias", 1, D, 0).replicate(T, 1);
  for (Index w = 0; w < W; ++w) p += X.middleRows(1 + w, T) * weight.col(w).asDiagonal();
  Matrix<Scalar> y = p;
  if (head.call.holds("activation")) y = p.unaryExpr(&silu<Scalar>);
  if (head.has("residual")) y += head["residual"];

  Matrices<Scalar> results{{"y", y}, {"final_state", X.bottomRows(W).transpose()}};
  if constexpr (std::is_same_v<Scalar, double>) {
    if (head.call.backward()) add_gradients(head, X, p, results);
  }
  return results;
}

template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::convolution
