// The oracle of the six recurrences: their activations, and then one's definition for each token.
#include <utility>

#include "reference/recurrences/recurrence.h"

namespace fla_verify::recurrences {
namespace {

template <class Scalar>
Matrices<Scalar> run(Rule rule, Forward<Scalar>* forward, Backward* backward, const Head<Scalar>& head) {
  const double scale = head.call.number("scale");
  const Index K = head.call.size("K"), V = head.call.size("V");
  const Tokens<Scalar> tokens = activate(rule, head);
  const std::array inputs{tokens.q, tokens.k, tokens.v, tokens.g, tokens.beta};
  TokenLoop loop(head, inputs,
                 [=](const Token<Scalar>& token, Matrix<Scalar>& S) { return forward(token, scale, S); });
  Matrices<Scalar> results;
  results["o"] = loop.outputs(results["final_state"] = head.get_or("initial_state", K, V, 0));
  if constexpr (std::is_same_v<Scalar, double>) {
    if (!head.call.backward()) return results;
    auto [dq, dk, dv, dg, dbeta] = loop.gradients(
        [=](const Token<double>& token, auto&&... rest) { return backward(token, scale, rest...); },
        head.get_or("do", head.length, V, 0),
        results["dinitial_state"] = head.get_or("dfinal_state", K, V, 0));
    results.merge(activate_backward(
        rule, head, tokens, {std::move(dq), std::move(dk), std::move(dv), std::move(dg), std::move(dbeta)}));
  }
  return results;
}

}  // namespace

Matrices<double> oracle(Rule rule, const Definition& definition, const Head<double>& head) {
  return run(rule, definition.forward, definition.backward, head);
}

Matrices<Complex> complex_forward(Rule rule, const Definition& definition, const Head<Complex>& head) {
  return run(rule, definition.complex_forward, definition.backward, head);
}

}  // namespace fla_verify::recurrences
