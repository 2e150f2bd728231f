// Runs a recurrence's definition along one sequence. The backward needs every token's state, so the forward
// keeps a checkpoint every sqrt(T) tokens, and the backward recomputes the states between two at a time.
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "reference/recurrences/recurrence.h"

namespace fla_verify::recurrences {
namespace {

Index checkpoint_interval(Index length) { return static_cast<Index>(std::ceil(std::sqrt(length))); }

template <class Scalar>
Token<Scalar> token_at(const Tokens<Scalar>& tokens, Index t) {
  return {tokens.q.row(t), tokens.k.row(t), tokens.v.row(t), tokens.g.row(t), tokens.beta.row(t)};
}

// A definition that has no gate, or no beta, leaves that gradient empty.
void set_token(Tokens<double>& tokens, Index t, const Token<double>& token) {
  tokens.q.row(t) = token.q;
  tokens.k.row(t) = token.k;
  tokens.v.row(t) = token.v;
  if (token.g.size() > 0) tokens.g.row(t) = token.g;
  if (token.beta.size() > 0) tokens.beta.row(t) = token.beta;
}

template <class Scalar>
Matrices<Scalar> outputs(Forward<Scalar>* forward, const Head<Scalar>& head, const Tokens<Scalar>& tokens,
                         std::vector<Matrix<Scalar>>* checkpoints = nullptr) {
  const double scale = head.call.number("scale");
  const Index interval = checkpoint_interval(head.length);
  Matrices<Scalar> results;
  Matrix<Scalar>& S = results["final_state"] =
      head.get_or("initial_state", tokens.k.cols(), tokens.v.cols(), 0);
  Matrix<Scalar>& o = results["o"].setZero(head.length, tokens.v.cols());
  for (Index t = 0; t < head.length; ++t) {
    if (checkpoints != nullptr && t % interval == 0) checkpoints->push_back(S);
    o.row(t) = forward(token_at(tokens, t), scale, S);
  }
  return results;
}

Matrices<double> gradients(Rule rule, const Definition& definition, const Head<double>& head,
                           const Tokens<double>& tokens, std::vector<Matrix<double>> checkpoints) {
  const double scale = head.call.number("scale");
  const Index interval = checkpoint_interval(head.length);
  const Matrix<double> d_o = head.get_or("do", head.length, tokens.v.cols(), 0);
  Matrix<double> dS = head.get_or("dfinal_state", tokens.k.cols(), tokens.v.cols(), 0);
  Tokens<double> d = tokens;                    // for its shapes
  std::vector<Matrix<double>> S(interval + 1);  // S[n] is the state before token first + n

  for (Index c = std::ssize(checkpoints) - 1; c >= 0; --c) {
    const Index first = c * interval, count = std::min(interval, head.length - first);
    S[0] = std::move(checkpoints[c]);
    for (Index n = 0; n < count; ++n) {
      S[n + 1] = S[n];
      definition.forward(token_at(tokens, first + n), scale, S[n + 1]);
    }
    for (Index n = count - 1; n >= 0; --n) {
      const Index t = first + n;
      set_token(d, t, definition.backward(token_at(tokens, t), scale, S[n], S[n + 1], d_o.row(t), dS));
    }
  }
  Matrices<double> results = activate_backward(rule, head, tokens, std::move(d));
  results["dinitial_state"] = std::move(dS);
  return results;
}

}  // namespace

Matrices<double> oracle(Rule rule, const Definition& definition, const Head<double>& head) {
  const Tokens<double> tokens = activate(rule, head);
  if (!head.call.backward()) return outputs(definition.forward, head, tokens);
  std::vector<Matrix<double>> checkpoints;
  Matrices<double> results = outputs(definition.forward, head, tokens, &checkpoints);
  results.merge(gradients(rule, definition, head, tokens, std::move(checkpoints)));
  return results;
}

Matrices<Complex> complex_forward(Rule rule, const Definition& definition, const Head<Complex>& head) {
  return outputs(definition.complex_forward, head, activate(rule, head));
}

}  // namespace fla_verify::recurrences
