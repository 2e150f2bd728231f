// The recurrences token by token: see recurrence.h for the notation.
//
// The backward needs M at every token. It keeps M at the start of each span of tokens and recomputes the
// rest. No row of M depends on another, so it does that for one band of rows at a time, which stays in the
// cache; what the rows share (x, g, and q or o) gets the sum over the bands.
#include <algorithm>
#include <vector>

#include "reference/recurrences/activations.h"

namespace fla_verify::recurrences {
namespace {

constexpr int kSpanTokens = 32;
constexpr Index kBandElements = 1024;

// Rows [first, first + size) of M.
struct Band {
  Index first = 0, size = 0;

  // Token t's entries for these rows.
  template <class Rows>
  auto of(Rows& tokens, Index t) const {
    return tokens.row(t).segment(first, size).transpose();
  }
};

std::vector<Band> bands_of(Index rows, Index columns) {
  const Index height = std::max<Index>(8, kBandElements / columns / 8 * 8);
  std::vector<Band> bands;
  for (Index first = 0; first < rows; first += height)
    bands.push_back({first, std::min(height, rows - first)});
  return bands;
}

// Activated tokens, with a decay for every column of M and a beta for every row.
template <class Scalar>
struct Steps {
  Steps(Rule rule, const Tokens<Scalar>& in)
      : rule(rule),
        q(in.q),
        x(in.x),
        y(in.y),
        decay(widened(in.g.unaryExpr([](Scalar g) { return std::exp(g); }), x.cols())),
        beta(widened(in.beta, y.cols())) {}

  static Matrix<Scalar> widened(const Matrix<Scalar>& values, Index columns) {
    if (values.cols() == columns) return values;
    Matrix<Scalar> wide(values.rows(), columns);
    for (Index t = 0; t < wide.rows(); ++t) wide.row(t).setConstant(values(t, 0));
    return wide;
  }

  Rule rule;
  const Matrix<Scalar>&q, &x, &y;
  Matrix<Scalar> decay, beta;
};

// What one token does to a band:
//
//   D = M diag(exp g)      forget
//   e = y - D x            what D gets wrong about x; the linear rule takes y alone
//   M = D + (beta e) x^T   correct it
template <class Scalar>
struct Step {
  Matrix<Scalar> D;
  Vector<Scalar> e, u;

  void apply(const Steps<Scalar>& in, const Band& band, Index t, Matrix<Scalar>& M) {
    D.resizeLike(M);
    for (Index r = 0; r < band.size; ++r) D.row(r) = M.row(r).cwiseProduct(in.decay.row(t));
    e = band.of(in.y, t);
    if (in.rule != Rule::linear) e.noalias() -= D * in.x.row(t).transpose();
    u = band.of(in.beta, t).cwiseProduct(e);
    for (Index r = 0; r < band.size; ++r) M.row(r) = D.row(r) + u(r) * in.x.row(t);
  }
};

// Advances the memory over the tokens, and returns what they read.
template <class Scalar>
Matrix<Scalar> forward(const Steps<Scalar>& in, Matrix<Scalar>& memory) {
  Matrix<Scalar> o = Matrix<Scalar>::Zero(in.x.rows(), in.rule == Rule::oja ? in.x.cols() : in.y.cols());
  Step<Scalar> step;
  for (const Band& band : bands_of(memory.rows(), memory.cols())) {
    Matrix<Scalar> M = memory.middleRows(band.first, band.size);
    for (Index t = 0; t < o.rows(); ++t) {
      step.apply(in, band, t, M);
      if (in.rule == Rule::oja) {
        o.row(t).transpose().noalias() += M.transpose() * band.of(in.q, t);
      } else {
        band.of(o, t).noalias() += M * in.q.row(t).transpose();
      }
    }
    memory.middleRows(band.first, band.size) = M;
  }
  return o;
}

// One token backwards. dM enters as the cotangent of M after the token, and leaves as that of M before it.
//
//   read     dM += do q^T      dq = M^T do, with M = D + u x^T     (Oja: dM += q do^T, dq = M do)
//   correct  du = dM x         dx = dM^T u       dbeta = du e       dy = de = beta du
//   error    dD = dM - de x^T  dx -= D^T de
//   forget   dg = the column sums of dD D        dM = dD diag(exp g)
void step_backward(const Steps<double>& in, const Band& band, Index t, const Step<double>& step,
                   const Matrix<double>& d_o, Matrix<double>& dM, Tokens<double>& d) {
  const auto& [D, e, u] = step;
  const auto x = in.x.row(t);
  if (in.rule == Rule::oja) {
    dM.noalias() += band.of(in.q, t) * d_o.row(t);
    band.of(d.q, t).noalias() += D * d_o.row(t).transpose();
    band.of(d.q, t) += x.dot(d_o.row(t)) * u;
  } else {
    dM.noalias() += band.of(d_o, t) * in.q.row(t);
    d.q.row(t).transpose().noalias() += D.transpose() * band.of(d_o, t);
    d.q.row(t) += u.dot(band.of(d_o, t)) * x;
  }

  auto de = band.of(d.y, t);
  de.noalias() += dM * x.transpose();  // du, so far
  d.x.row(t).transpose().noalias() += dM.transpose() * u;
  band.of(d.beta, t) = de.cwiseProduct(e);
  de.array() *= band.of(in.beta, t).array();

  if (in.rule != Rule::linear) {
    dM.noalias() -= de * x;
    d.x.row(t).transpose().noalias() -= D.transpose() * de;
  }

  for (Index r = 0; r < band.size; ++r) {
    d.g.row(t) += dM.row(r).cwiseProduct(D.row(r));
    dM.row(r).array() *= in.decay.row(t).array();
  }
}

// Takes the memory's cotangent back over the tokens, given the memory before them. Returns their gradients.
Tokens<double> backward(Rule rule, const Tokens<double>& tokens, const Matrix<double>& memory,
                        const Matrix<double>& d_o, Matrix<double>& d_memory,
                        std::vector<Step<double>>& steps) {
  const Steps<double> in(rule, tokens);
  const auto zeros = [](const Matrix<double>& like) {
    return Matrix<double>::Zero(like.rows(), like.cols());
  };
  Tokens<double> d{zeros(in.q), zeros(in.x), zeros(in.y), zeros(in.decay), zeros(in.beta)};
  for (const Band& band : bands_of(memory.rows(), memory.cols())) {
    Matrix<double> M = memory.middleRows(band.first, band.size);
    Matrix<double> dM = d_memory.middleRows(band.first, band.size);
    for (Index t = 0; t < d_o.rows(); ++t) steps[t].apply(in, band, t, M);
    for (Index t = d_o.rows() - 1; t >= 0; --t) step_backward(in, band, t, steps[t], d_o, dM, d);
    d_memory.middleRows(band.first, band.size) = dM;
  }
  if (tokens.g.cols() == 1) d.g = d.g.rowwise().sum().eval();
  if (tokens.beta.cols() == 1) d.beta = d.beta.rowwise().sum().eval();
  return d;
}

void add_gradients(Rule rule, const Head<double>& head, const std::vector<Chunk>& spans,
                   const std::vector<Matrix<double>>& checkpoints, Matrices<double>& results) {
  Matrix<double> d_memory = memory_from(rule, head, "dfinal_state");
  std::vector<Step<double>> steps(kSpanTokens);
  for (Index s = std::ssize(spans) - 1; s >= 0; --s) {
    const Chunk& span = spans[s];
    Matrix<double> d_o = Matrix<double>::Zero(span.size, head.call.size("V"));
    if (head.has("do")) d_o = head["do"].middleRows(span.begin, span.size);
    const Tokens<double> tokens = activate(rule, head, span);
    const Tokens<double> d = backward(rule, tokens, checkpoints[s], d_o, d_memory, steps);
    activate_backward(rule, head, span, tokens, d, results);
  }
  results["dinitial_state"] = oriented(rule, d_memory);
}

}  // namespace

template <class Scalar>
Matrices<Scalar> oracle(Rule rule, const Head<Scalar>& head) {
  const std::vector<Chunk> spans = chunks_of(head.length, {.chunk = kSpanTokens});
  Matrices<Scalar> results = zero_results(head);
  Matrix<Scalar> memory = memory_from(rule, head, "initial_state");
  std::vector<Matrix<Scalar>> checkpoints;
  for (const Chunk& span : spans) {
    if (head.call.backward()) checkpoints.push_back(memory);
    const Tokens<Scalar> tokens = activate(rule, head, span);
    results["o"].middleRows(span.begin, span.size) = forward(Steps<Scalar>(rule, tokens), memory);
  }
  results["final_state"] = oriented(rule, memory);
  if constexpr (std::is_same_v<Scalar, double>) {
    if (head.call.backward()) add_gradients(rule, head, spans, checkpoints, results);
  }
  return results;
}

template Matrices<double> oracle(Rule, const Head<double>&);
template Matrices<Complex> oracle(Rule, const Head<Complex>&);

}  // namespace fla_verify::recurrences
