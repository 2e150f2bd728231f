// The recurrences token by token: see recurrence.h for the notation.
#include <algorithm>
#include <vector>

#include "reference/recurrences/activations.h"
#include "reference/recurrences/oracle_backward.h"

namespace fla_verify::recurrences {
namespace {

// The backward is given M at the start of each span, and recomputes the rest.
constexpr int kSpanTokens = 32;

// No row of M depends on another, so a band of rows meets all of a span's tokens while it is in cache.
constexpr int kBandRows = 32;

template <class Scalar>
using Band = Eigen::Array<Scalar, kBandRows, Eigen::Dynamic>;

// Some rows of a matrix, and zeros after its last.
template <class Rows>
Band<typename Rows::Scalar> band_of(const Rows& matrix, const Chunk& rows) {
  Band<typename Rows::Scalar> band = Band<typename Rows::Scalar>::Zero(kBandRows, matrix.cols());
  band.topRows(rows.size) = matrix.middleRows(rows.begin, rows.size);
  return band;
}

// Advances the memory over the tokens, and returns what they read. Eigen's calls cost as much as a column's
// arithmetic unless they are inlined.
template <Rule rule, class Scalar>
[[gnu::flatten]] Matrix<Scalar> forward(const Tokens<Scalar>& in, Matrix<Scalar>& memory) {
  using Column = Eigen::Array<Scalar, kBandRows, 1>;
  const Index width = memory.cols();
  const Matrix<Scalar> decays = decays_of(in), betas = widened(in.beta, in.y.cols());
  const Matrix<Scalar> decayed_x = decays.cwiseProduct(in.x);
  Matrix<Scalar> o = Matrix<Scalar>::Zero(in.x.rows(), rule == Rule::oja ? width : memory.rows());
  for (const Chunk& rows : chunks_of(memory.rows(), {.chunk = kBandRows})) {
    Band<Scalar> band = band_of(memory, rows), queries;
    const Band<Scalar> y = band_of(in.y.transpose(), rows), beta = band_of(betas.transpose(), rows);
    if constexpr (rule == Rule::oja) queries = band_of(in.q.transpose(), rows);
    Eigen::Map<Band<Scalar>> M(band.data(), kBandRows, width);
    for (Index t = 0; t < o.rows(); ++t) {
      const Scalar *x = &in.x(t, 0), *decay = &decays(t, 0), *q = &in.q(t, 0);
      Column u = y.col(t), read = Column::Zero();
      if constexpr (rule != Rule::linear) {
        for (Index c = 0; c < width; ++c) u -= M.col(c) * decayed_x(t, c);
        u *= beta.col(t);
      }
      for (Index c = 0; c < width; ++c) {
        const Column m = M.col(c) * decay[c] + u * x[c];
        if constexpr (rule == Rule::oja) {
          o(t, c) += (m * queries.col(t)).sum();
        } else {
          read += m * q[c];
        }
        M.col(c) = m;
      }
      if constexpr (rule != Rule::oja) o.row(t).segment(rows.begin, rows.size) = Column(read).head(rows.size);
    }
    memory.middleRows(rows.begin, rows.size) = M.topRows(rows.size);
  }
  return o;
}

template <class Scalar>
Matrix<Scalar> forward(Rule rule, const Tokens<Scalar>& in, Matrix<Scalar>& M) {
  if (rule == Rule::linear) return forward<Rule::linear>(in, M);
  return rule == Rule::delta ? forward<Rule::delta>(in, M) : forward<Rule::oja>(in, M);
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
