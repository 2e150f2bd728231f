// What the oracle does to a recurrence's inputs before the recurrence proper, and that step's backward.
#include <cmath>
#include <utility>

#include "reference/operators/activations.h"
#include "reference/recurrences/norm.h"
#include "reference/recurrences/recurrence.h"

namespace fla_verify::recurrences {
namespace {

// The divisor n of a row of this width whose squares sum to s.
template <class Scalar>
Scalar divisor(NormFormula formula, double epsilon, Scalar s, Index width) {
  if (formula == NormFormula::outside) return std::sqrt(s) + epsilon;
  if (formula == NormFormula::floor) return std::real(std::sqrt(s)) > epsilon ? std::sqrt(s) : epsilon;
  return std::sqrt(s + epsilon * static_cast<double>(formula == NormFormula::mean ? width : 1));
}

// 2 dn/ds
double divisor_slope(NormFormula formula, double epsilon, double s, double n) {
  if (formula == NormFormula::outside) return s > 0 ? 1 / std::sqrt(s) : 0;
  return formula == NormFormula::floor && n <= epsilon ? 0 : 1 / n;
}

// y = x / n for each row, where n is usually sqrt(sum(x^2) + epsilon).
template <class Scalar>
Matrix<Scalar> normalised(const Call& call, Matrix<Scalar> x) {
  const NormFormula formula = norm_formula(call);
  const double epsilon = norm_epsilon(call);
  for (auto row : x.rowwise())
    row *= 1.0 / divisor<Scalar>(formula, epsilon, row.cwiseProduct(row).sum(), x.cols());
  return x;
}

// dx = (dy - x (y . dy) 2 dn/ds) / n
Matrix<double> normalised_backward(const Call& call, const Matrix<double>& x, Matrix<double> d) {
  const NormFormula formula = norm_formula(call);
  const double epsilon = norm_epsilon(call);
  for (Index t = 0; t < x.rows(); ++t) {
    const double s = x.row(t).squaredNorm(), n = divisor(formula, epsilon, s, x.cols());
    d.row(t) =
        (d.row(t) - x.row(t) * (x.row(t).dot(d.row(t)) / n * divisor_slope(formula, epsilon, s, n))) / n;
  }
  return d;
}

// 1, unless the operator has a gate for each channel.
Index gate_width(const Call& call) {
  const InputSpec* gate = call.op().find_input(Role::gate);
  return gate == nullptr || gate->axes.back() == call.op().wide_heads ? 1 : call.size(gate->axes.back());
}

// a = the raw gate + dt_bias
template <class Scalar>
Matrix<Scalar> biased_gate(Rule rule, const Head<Scalar>& head) {
  Matrix<Scalar> a = head.get_or(gate_name(rule), head.length, gate_width(head.call), 0);
  if (head.has("dt_bias")) a.rowwise() += head["dt_bias"].row(0);
  return a;
}

// With A = exp(A_log), g = -A softplus(a), or lower_bound sigmoid(A a).
template <class Scalar>
Matrix<Scalar> gate(Rule rule, const Head<Scalar>& head) {
  Matrix<Scalar> a = biased_gate(rule, head);
  if (!head.has("A_log")) return a;
  const Scalar A = std::exp(head["A_log"](0, 0));
  if (!head.call.holds("lower_bound")) return -A * a.unaryExpr(&soft_plus<Scalar>);
  return head.call.number("lower_bound") * (A * a).unaryExpr(&logistic<Scalar>);
}

// Returns da.
Matrix<double> raw_gate_backward(Rule rule, const Head<double>& head, const Matrix<double>& g,
                                 const Matrix<double>& dg, Matrices<double>& gradients) {
  const Matrix<double> a = biased_gate(rule, head);
  const double A = std::exp(head["A_log"](0, 0));
  Matrix<double> da;
  if (head.call.holds("lower_bound")) {
    da = head.call.number("lower_bound") * A * (A * a).unaryExpr(&logistic_slope).cwiseProduct(dg);
    gradients["dA_log"].setConstant(1, 1, da.cwiseProduct(a).sum());
  } else {
    da = -A * a.unaryExpr(&logistic<double>).cwiseProduct(dg);
    gradients["dA_log"].setConstant(1, 1, dg.cwiseProduct(g).sum());
  }
  if (head.has("dt_bias")) gradients["ddt_bias"] = da.colwise().sum();
  return da;
}

double largest_beta(const Call& call) { return call.holds("allow_neg_eigval") ? 2 : 1; }

}  // namespace

template <class Scalar>
Tokens<Scalar> activate(Rule rule, const Head<Scalar>& head) {
  const Call& call = head.call;
  Tokens<Scalar> tokens{.q = head["q"],
                        .k = head["k"],
                        .v = head["v"],
                        .g = gate(rule, head),
                        .beta = head.get_or("beta", head.length, 1, 1)};
  if (call.holds("use_q_l2norm")) tokens.q = normalised(call, tokens.q);
  if (call.holds("use_k_l2norm")) tokens.k = normalised(call, tokens.k);
  if (call.holds("beta_is_logit"))
    tokens.beta = largest_beta(call) * tokens.beta.unaryExpr(&logistic<Scalar>);
  if (rule == Rule::oja && tokens.beta.cols() == 1)
    tokens.beta = tokens.beta.replicate(1, call.size("K")).eval();
  return tokens;
}

Matrices<double> activate_backward(Rule rule, const Head<double>& head, const Tokens<double>& tokens,
                                   Tokens<double> d) {
  const Call& call = head.call;
  Matrices<double> gradients;
  if (call.holds("use_q_l2norm")) d.q = normalised_backward(call, head["q"], d.q);
  if (call.holds("use_k_l2norm")) d.k = normalised_backward(call, head["k"], d.k);
  if (head.has("A_log")) d.g = raw_gate_backward(rule, head, tokens.g, d.g, gradients);
  if (head.has("beta") && head["beta"].cols() == 1) d.beta = d.beta.rowwise().sum().eval();
  if (call.holds("beta_is_logit"))
    d.beta = largest_beta(call) * head["beta"].unaryExpr(&logistic_slope).cwiseProduct(d.beta);
  gradients["dq"] = std::move(d.q);
  gradients["dk"] = std::move(d.k);
  gradients["dv"] = std::move(d.v);
  gradients["d" + gate_name(rule)] = std::move(d.g);
  gradients["dbeta"] = std::move(d.beta);
  return gradients;
}

template Tokens<double> activate(Rule, const Head<double>&);
template Tokens<Complex> activate(Rule, const Head<Complex>&);

}  // namespace fla_verify::recurrences
