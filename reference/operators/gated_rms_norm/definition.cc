// The gated RMS norm after a recurrence. Each token is a row, and so is each of its groups of channels in
// norm(). With * element by element, s = activation(g), and x including any residual:
//
//   norm(u) = u / sqrt(mean(u^2) + eps)
//   y = (norm(x) * weight + bias) * s        with norm_before_gate, as in Gated DeltaNet
//   y = norm(x * s) * weight + bias          without it, as in Mamba-2
#include "reference/operators/activations.h"
#include "reference/operators/gated_rms_norm/gated_rms_norm.h"

namespace fla_verify::rms_norm {
namespace {

template <class Scalar>
using Array = Eigen::Array<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Replaces each element by the mean of its group.
template <class Scalar>
Array<Scalar> group_means(const Call& call, Array<Scalar> x) {
  const Index width = group_width(call);
  for (Index first = 0; first < x.cols(); first += width)
    x.middleCols(first, width) = x.middleCols(first, width).rowwise().mean().eval().replicate(1, width);
  return x;
}

}  // namespace

// The backward, with u the argument of norm, n = u / rms its result, and a = n * weight + bias:
//
//   dweight = sum_t da * n        dbias = sum_t da        dn = da * weight
//   du = (dn - n mean(dn * n)) / rms
template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head) {
  const Call& call = head.call;
  const Index T = head.length, D = call.size("D");
  const bool gate_last = call.holds("norm_before_gate"), sigmoid = call.word("activation") == "sigmoid";
  const Array<Scalar> x = head["x"] + head.get_or("residual", T, D, 0);
  const Array<Scalar> s = head["g"].unaryExpr(sigmoid ? &logistic<Scalar> : &silu<Scalar>);
  const Array<Scalar> weight = head.get_or("weight", 1, D, 1).replicate(T, 1);
  const Array<Scalar> bias = head.get_or("bias", 1, D, 0).replicate(T, 1);

  const Array<Scalar> u = gate_last ? x : Array<Scalar>(x * s);
  const Array<Scalar> rms = (group_means<Scalar>(call, u * u) + Scalar(call.number("eps"))).sqrt();
  const Array<Scalar> n = u / rms, a = n * weight + bias;
  Matrices<Scalar> results;
  results["y"] = gate_last ? Array<Scalar>(a * s) : a;

  if constexpr (std::is_same_v<Scalar, double>) {
    if (!call.backward()) return results;
    const Array<double> dy = head["dy"], da = gate_last ? Array<double>(dy * s) : dy, dn = da * weight;
    const Array<double> du = (dn - n * group_means<double>(call, dn * n)) / rms;
    const Array<double> ds = gate_last ? dy * a : du * x;
    results["dweight"] = (da * n).colwise().sum();
    results["dbias"] = da.colwise().sum();
    results["dx"] = results["dresidual"] = gate_last ? du : Array<double>(du * s);
    results["dg"] = ds * head["g"].unaryExpr(sigmoid ? &logistic_slope : &silu_slope).array();
  }
  return results;
}

template Matrices<double> oracle(const Head<double>&);
template Matrices<Complex> oracle(const Head<Complex>&);

}  // namespace fla_verify::rms_norm
