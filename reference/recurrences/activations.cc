#include "reference/recurrences/activations.h"

#include <cmath>

#include "reference/recurrences/norm.h"

namespace fla_verify::recurrences {
namespace {

double log_one_plus(double x) { return std::log1p(x); }
Complex log_one_plus(Complex x) { return std::log(1.0 + x); }

template <class Scalar>
Scalar logistic(Scalar x) {
  return std::real(x) > 0 ? 1.0 / (1.0 + std::exp(-x)) : std::exp(x) / (1.0 + std::exp(x));
}

double logistic_slope(double x) { return logistic(x) * logistic(-x); }

template <class Scalar>
Scalar soft_plus(Scalar x) {
  return std::real(x) > 0 ? x + log_one_plus(std::exp(-x)) : log_one_plus(std::exp(x));
}

template <class Scalar>
Matrix<Scalar> rows_or(const Head<Scalar>& head, const std::string& name, const Chunk& span,
                       double absent = 0) {
  if (head.has(name)) return head[name].middleRows(span.begin, span.size);
  return Matrix<Scalar>::Constant(span.size, 1, absent);
}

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

// a = the raw gate + dt_bias
template <class Scalar>
Matrix<Scalar> biased_gate(Rule rule, const Head<Scalar>& head, const Chunk& span) {
  Matrix<Scalar> a = rows_or(head, gate_name(rule), span);
  if (head.has("dt_bias")) a.rowwise() += head["dt_bias"].row(0);
  return a;
}

// With A = exp(A_log), g = -A softplus(a), or lower_bound sigmoid(A a).
template <class Scalar>
Matrix<Scalar> gate(Rule rule, const Head<Scalar>& head, const Chunk& span) {
  Matrix<Scalar> a = biased_gate(rule, head, span);
  if (!head.has("A_log")) return a;
  const Scalar A = std::exp(head["A_log"](0, 0));
  if (!head.call.holds("lower_bound")) return -A * a.unaryExpr(&soft_plus<Scalar>);
  return head.call.number("lower_bound") * (A * a).unaryExpr(&logistic<Scalar>);
}

// Returns da.
Matrix<double> raw_gate_backward(Rule rule, const Head<double>& head, const Chunk& span,
                                 const Matrix<double>& g, const Matrix<double>& dg,
                                 Matrices<double>& gradients) {
  const Matrix<double> a = biased_gate(rule, head, span);
  const double A = std::exp(head["A_log"](0, 0));
  Matrix<double> da;
  if (head.call.holds("lower_bound")) {
    da = head.call.number("lower_bound") * A * (A * a).unaryExpr(&logistic_slope).cwiseProduct(dg);
    gradients["dA_log"](0, 0) += da.cwiseProduct(a).sum();
  } else {
    da = -A * a.unaryExpr(&logistic<double>).cwiseProduct(dg);
    gradients["dA_log"](0, 0) += dg.cwiseProduct(g).sum();
  }
  if (head.has("dt_bias")) gradients["ddt_bias"] += da.colwise().sum();
  return da;
}

double largest_beta(const Call& call) { return call.holds("allow_neg_eigval") ? 2 : 1; }

}  // namespace

template <class Scalar>
Tokens<Scalar> activate(Rule rule, const Head<Scalar>& head, const Chunk& span) {
  const Call& call = head.call;
  Tokens<Scalar> tokens{.q = rows_or(head, "q", span),
                        .x = rows_or(head, "k", span),
                        .y = rows_or(head, "v", span),
                        .g = gate(rule, head, span),
                        .beta = rows_or(head, "beta", span, 1)};
  if (call.holds("use_q_l2norm")) tokens.q = normalised(call, tokens.q);
  if (call.holds("use_k_l2norm")) tokens.x = normalised(call, tokens.x);
  if (call.holds("beta_is_logit"))
    tokens.beta = largest_beta(call) * tokens.beta.unaryExpr(&logistic<Scalar>);
  tokens.q *= call.number("scale");
  if (rule == Rule::oja) tokens.x.swap(tokens.y);
  return tokens;
}

void activate_backward(Rule rule, const Head<double>& head, const Chunk& span, const Tokens<double>& tokens,
                       const Tokens<double>& d, Matrices<double>& gradients) {
  const Call& call = head.call;
  const auto put = [&](const std::string& input, const Matrix<double>& gradient) {
    if (head.has(input)) gradients["d" + input].middleRows(span.begin, span.size) = gradient;
  };
  const Matrix<double> dq = call.number("scale") * d.q;
  const Matrix<double>& dk = rule == Rule::oja ? d.y : d.x;
  put("q", call.holds("use_q_l2norm") ? normalised_backward(call, rows_or(head, "q", span), dq) : dq);
  put("k", call.holds("use_k_l2norm") ? normalised_backward(call, rows_or(head, "k", span), dk) : dk);
  put("v", rule == Rule::oja ? d.x : d.y);
  put(gate_name(rule),
      head.has("A_log") ? raw_gate_backward(rule, head, span, tokens.g, d.g, gradients) : d.g);
  if (call.holds("beta_is_logit")) {
    put("beta",
        largest_beta(call) * rows_or(head, "beta", span).unaryExpr(&logistic_slope).cwiseProduct(d.beta));
  } else {
    put("beta", d.beta);
  }
}

template Tokens<double> activate(Rule, const Head<double>&, const Chunk&);
template Tokens<Complex> activate(Rule, const Head<Complex>&, const Chunk&);

}  // namespace fla_verify::recurrences
