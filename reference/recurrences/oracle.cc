// The recurrences token by token: see recurrence.h for the notation.
#include <algorithm>
#include <vector>

#include "reference/recurrences/activations.h"
#include "reference/recurrences/oracle_backward.h"

namespace fla_verify::recurrences {
namespace {

// The backward is given M at the start of each span, and recomputes the rest.
constexpr int kSpanTokens = 32;

// A row whose operators work element by element.
template <class Rows>
auto row_of(Rows& matrix, Index i) {
  return Eigen::ArrayX<typename Rows::Scalar>::Map(matrix.data() + i * matrix.cols(), matrix.cols());
}

// Advances the memory over the tokens, and returns what they read. Eigen's calls cost as much as a row's
// arithmetic unless they are inlined.
template <class Scalar>
[[gnu::flatten]] Matrix<Scalar> forward(Rule rule, const Tokens<Scalar>& in, Matrix<Scalar>& M) {
  const Matrix<Scalar> decays = decays_of(in), betas = widened(in.beta, in.y.cols());
  Matrix<Scalar> o = Matrix<Scalar>::Zero(in.x.rows(), rule == Rule::oja ? M.cols() : M.rows());
  for (Index t = 0; t < o.rows(); ++t) {
    const auto q = row_of(in.q, t), x = row_of(in.x, t), y = row_of(in.y, t);
    const auto decay = row_of(decays, t), beta = row_of(betas, t);
    for (Index r = 0; r < M.rows(); ++r) {  // no row of M depends on another
      auto m = row_of(M, r);
      const Scalar u = rule == Rule::linear ? y(r) : beta(r) * (y(r) - (m * decay * x).sum());
      m = m * decay + u * x;
      if (rule == Rule::oja) {
        row_of(o, t) += q(r) * m;
      } else {
        o(t, r) = (m * q).sum();
      }
    }
  }
  return o;
}

void add_gradients(Rule rule, const Head<double>& head, const std::vector<Chunk>& spans,
                   const std::vector<Matrix<double>>& checkpoints, Matrices<double>& results) {
  Matrix<double> dM = memory_from(rule, head, "dfinal_state");
  for (Index s = std::ssize(spans) - 1; s >= 0; --s) {
    const Chunk& span = spans[s];
    Matrix<double> d_o = Matrix<double>::Zero(span.size, head.call.size("V"));
    if (head.has("do")) d_o = head["do"].middleRows(span.begin, span.size);
    const Tokens<double> tokens = activate(rule, head, span);
    activate_backward(rule, head, span, tokens, backward(rule, tokens, checkpoints[s], d_o, dM), results);
  }
  results["dinitial_state"] = oriented(rule, dM);
}

}  // namespace

template <class Scalar>
Matrices<Scalar> oracle(Rule rule, const Head<Scalar>& head) {
  const std::vector<Chunk> spans = chunks_of(head.length, {.chunk = kSpanTokens});
  Matrices<Scalar> results = zero_results(head);
  Matrix<Scalar> M = memory_from(rule, head, "initial_state");
  std::vector<Matrix<Scalar>> checkpoints;
  for (const Chunk& span : spans) {
    if (head.call.backward()) checkpoints.push_back(M);
    results["o"].middleRows(span.begin, span.size) = forward(rule, activate(rule, head, span), M);
  }
  results["final_state"] = oriented(rule, M);
  if constexpr (std::is_same_v<Scalar, double>) {
    if (head.call.backward()) add_gradients(rule, head, spans, checkpoints, results);
  }
  return results;
}

template Matrices<double> oracle(Rule, const Head<double>&);
template Matrices<Complex> oracle(Rule, const Head<Complex>&);

}  // namespace fla_verify::recurrences
