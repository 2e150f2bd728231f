// The recurrences token by token: see recurrence.h for the notation.
#include <vector>

#include "reference/recurrences/oracle_backward.h"

namespace fla_verify::recurrences {
namespace {

constexpr int kSpanTokens = 32;  // between checkpoints

// Advances the memory over the tokens, and returns what they read. `errors` arrives as y. Eigen's calls cost
// as much as a small band's arithmetic unless they are inlined.
template <class Scalar>
[[gnu::flatten]] Matrix<Scalar> forward(Rule rule, const Tokens<Scalar>& in, Bands<Scalar>& memory,
                                        AlongRows<Scalar>& errors) {
  const Index tokens = in.x.rows();
  const Matrix<Scalar> decays = decays_of(in);
  const AlongColumns<Scalar> x(in.x), decay(decays), decayed_x(decays.cwiseProduct(in.x));
  const AlongRows<Scalar> beta(widened(in.beta, in.y.cols()));
  const auto scan = [&](const auto& read) {
    for (Index band = 0; band < memory.count(); ++band) {
      const Band<Scalar> M = memory[band];
      for (Index t = 0; t < tokens; ++t) {
        Column<Scalar>& e = errors[t][band];
        if (rule != Rule::linear) e -= times<Scalar>(M, decayed_x[t]);
        update<Scalar>(M, M, decay[t], beta[t][band] * e, x[t]);
        read(M, band, t);
      }
    }
  };
  if (rule == Rule::oja) {
    const AlongRows<Scalar> q(in.q);
    AlongColumns<Scalar> o(tokens, in.x.cols());
    scan([&](Band<Scalar> M, Index band, Index t) { add_transposed_times<Scalar>(M, q[t][band], o[t]); });
    return o.matrix();
  }
  const AlongColumns<Scalar> q(in.q);
  AlongRows<Scalar> o(tokens, in.y.cols());
  scan([&](Band<Scalar> M, Index band, Index t) { o[t][band] = times<Scalar>(M, q[t]); });
  return o.matrix();
}

void add_gradients(Rule rule, const Head<double>& head, const std::vector<Chunk>& spans,
                   std::vector<Checkpoint<double>> checkpoints, Matrices<double>& results) {
  Bands<double> dM(memory_from(rule, head, "dfinal_state"));
  for (Index s = std::ssize(spans) - 1; s >= 0; --s) {
    const Chunk& span = spans[s];
    Matrix<double> d_o = Matrix<double>::Zero(span.size, head.call.size("V"));
    if (head.has("do")) d_o = head["do"].middleRows(span.begin, span.size);
    const Tokens<double> tokens = activate(rule, head, span);
    const Tokens<double> d = backward(rule, tokens, std::move(checkpoints[s]), d_o, dM);
    activate_backward(rule, head, span, tokens, d, results);
  }
  results["dinitial_state"] = oriented(rule, dM.matrix());
}

}  // namespace

template <class Scalar>
Matrices<Scalar> oracle(Rule rule, const Head<Scalar>& head) {
  const std::vector<Chunk> spans = chunks_of(head.length, {.chunk = kSpanTokens});
  Matrices<Scalar> results = zero_results(head);
  Bands<Scalar> M(memory_from(rule, head, "initial_state"));
  MatrixArena arena;
  std::vector<Checkpoint<Scalar>> checkpoints;
  for (const Chunk& span : spans) {
    const Tokens<Scalar> tokens = activate(rule, head, span);
    AlongRows<Scalar> errors(tokens.y);
    if (head.call.backward()) checkpoints.push_back({M.copy_in(arena), {0, 0}});
    results["o"].middleRows(span.begin, span.size) = forward(rule, tokens, M, errors);
    if (head.call.backward()) checkpoints.back().errors = std::move(errors);
  }
  results["final_state"] = oriented(rule, M.matrix());
  if constexpr (std::is_same_v<Scalar, double>) {
    if (head.call.backward()) add_gradients(rule, head, spans, std::move(checkpoints), results);
  }
  return results;
}

template Matrices<double> oracle(Rule, const Head<double>&);
template Matrices<Complex> oracle(Rule, const Head<Complex>&);

}  // namespace fla_verify::recurrences
