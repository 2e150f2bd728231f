// The recurrences a chunk at a time, as GPUs run them: see recurrence.h for the notation. With X, Y and U
// holding a chunk's tokens as rows, G the running sum of its gates, and M the memory before it:
//
//   T  = (I + the strictly lower part of beta scores(X, X))^-1
//   U  = T (beta Y) - T (beta X exp G) M^T                 the linear rule has U = Y
//   O  = (Q exp G) M^T + scores(Q, X) U                    Oja: (Q M) exp G + mix(Q U^T, X)
//   M <- M exp(G_last) + U^T (X exp(G_last - G))
//
// The carried memory and its cotangent are never rounded; their uses in a product are. gates.h says how
// the gates' gradient is formed. A beta per channel has no chunked form, so its chunks are single tokens.
#include "reference/recurrences/noise_model.h"

#include <algorithm>
#include <cmath>

#include "reference/noise/gates.h"
#include "reference/recurrences/norm.h"
#include "reference/tensor/rounding.h"

namespace fla_verify::recurrences {
namespace {

Var divisor(NormFormula formula, double epsilon, Var x) {
  constexpr double kRootOfZero = 1e-30;  // keeps the root's slope finite
  const Var s = row_sums(x * x);
  if (formula == NormFormula::outside) return sqrt(s + kRootOfZero) + epsilon;
  if (formula == NormFormula::floor) {
    const double least = epsilon * epsilon;
    const Matrix<double> above = (x.tape->value(s).array() > least).cast<double>();
    return sqrt((s + -least) * x.tape->constant(above) + least);
  }
  return sqrt(s + epsilon * static_cast<double>(formula == NormFormula::mean ? x.columns : 1));
}

// The gradient is a difference of two terms, which kernels form from the rounded result.
Var normalised(const Call& call, Var x) {
  return round(round_cotangent(x) / divisor(norm_formula(call), norm_epsilon(call), x));
}

Var raw_gate(const Call& call, const Vars& in, Var a) {
  if (in.contains("dt_bias")) a = a + in.at("dt_bias");
  a = with_fp32_error(a);
  const Var A = with_fp32_error(exp(in.at("A_log")));
  if (call.holds("lower_bound")) return call.number("lower_bound") * sigmoid(a * A);
  return softplus_through_log(a) * -A;
}

// The part of the scale that goes on the output, and not on q. A kernel may apply it at either end. That
// matters only in fp16, where a scale above 1 that comes last magnifies what has underflowed.
double late_scale(const Call& call, const Rounding& rounding) {
  const bool late = rounding.has_fp16_range() && rounding.kind == Rounding::Kind::independent;
  return late ? std::max(std::abs(call.number("scale")), 1.0) : 1.0;
}

// A kernel may form beta (Y - X exp(G) M^T) first, and round that. Each channel of Y then errs by itself,
// where an error in W moves them all along one row of M, which a cotangent may happen not to see.
Var with_residual_error(Var U, Var T, Var weighted_x, Var weighted_y, Var start) {
  if (U.tape->rounding().kind != Rounding::Kind::independent) return U;
  const Var residual = weighted_y - matmul(weighted_x, transpose(start));
  return U + matmul(detach(T), round(residual) - residual);
}

// Such a kernel also rounds the cotangent of X exp(G) M^T, which a small beta can take below fp16's range.
Var with_recall_underflow(Var U, Var T, Var beta, Var decayed_x, Var start) {
  const Rounding& rounding = U.tape->rounding();
  if (rounding.kind != Rounding::Kind::independent || !rounding.has_fp16_range()) return U;
  const Var recalled = matmul(decayed_x, transpose(start));
  return U - matmul(detach(T), detach(beta) * (round_cotangent(recalled) - recalled));
}

// U: what each token adds to the memory, given those before it.
Var corrections(Rule rule, const Activated& in, const Addresses& x, Var start) {
  if (rule == Rule::linear) return round(in.y);
  if (in.beta.columns > 1) {
    const Var recalled = matmul(round(x.read * x.from_start), transpose(start));
    return round(round(in.beta) * (round(in.y) - round(recalled)));
  }
  const Var T = unit_lower_inverse(in.beta * scores(x.decay, round(x.read), round(x.write)));
  const Var beta = round(in.beta);  // some kernels fold it into T before rounding
  const Var U = solve_corrections(T, beta * x.read * x.from_start, beta * in.y, start);
  return with_recall_underflow(U, T, beta, x.read * x.from_start, start);
}

Var outputs(Rule rule, Var q, const Addresses& x, Var cancelled, Var start, Var U) {
  if (rule == Rule::oja) {
    // The backward contracts over the gated axis, so it must decay `do` before it rounds it.
    const Var earlier = round_value(round_cotangent(matmul(round(q), start)) * x.from_start);
    const Var weights = round(lower(matmul(round(q), transpose(U))));
    const Var o = earlier + round(mix(x.decay, weights, round(x.write)));
    return with_cancelled_term(o, o, cancelled);
  }
  q = with_cancelled_term(q, q, cancelled);
  const Var earlier = round(matmul(round(q * x.from_start), transpose(start)));
  const Var weights = round(scores(x.decay, round(q), round(x.write)));
  return earlier + round(matmul(weights, U));
}

}  // namespace

Activated activate(Rule rule, const Call& call, const Vars& in) {
  Var q = in.at("q"), k = in.at("k");
  const auto input_or = [&](const std::string& name, double absent) {
    return in.contains(name) ? in.at(name) : q.tape->constant(Matrix<double>::Constant(q.rows, 1, absent));
  };
  Var g = input_or(gate_name(rule), 0), beta = input_or("beta", 1);
  if (call.holds("use_q_l2norm")) q = normalised(call, q);
  if (call.holds("use_k_l2norm")) k = normalised(call, k);
  if (in.contains("A_log")) g = raw_gate(call, in, g);
  if (call.holds("beta_is_logit")) beta = (call.holds("allow_neg_eigval") ? 2.0 : 1.0) * sigmoid(beta);
  const double late = late_scale(call, q.tape->rounding());
  q = call.number("scale") / late * q;
  return rule == Rule::oja ? Activated{q, in.at("v"), in.at("v"), k, g, beta, late}
                           : Activated{q, k, k, in.at("v"), g, beta, late};
}

Var solve_corrections(Var T, Var x, Var y, Var start) {
  x = round(x);
  const Var W = round(matmul(T, x));
  y = round(y);
  const Var fresh = round(matmul(T, y));
  return with_residual_error(round(fresh - matmul(W, transpose(start))), T, x, y, start);
}

// A kernel may put a head's decay on U in place of X. That errs as much, except where the product underflows.
// The gradient of the old memory's decay comes from the rounded copies of that memory and of the cotangent.
Var next_memory(const Addresses& x, Var memory, Var start, Var U, Var to_end) {
  if (to_end.columns == 1) U = with_underflow(U, to_end);
  const Var carry = last_row(x.from_start), added = matmul(transpose(U), round(x.write * to_end));
  return memory * detach(carry) + round_cotangent(with_gradient_term(added, start, carry));
}

// A kernel may go token by token, and read a token's own write back from the fp32 memory. Each channel of
// the reading then errs by the size of its terms, however well those cancel. That shows in an fp32 output,
// and at any precision in the gates' gradient, from which the reading cancels.
Var with_own_write_error(Rule rule, Var o, const Activated& in, Var U, Var cancelled) {
  constexpr double kRootOfZero = 1e-37;
  const Rounding& rounding = o.tape->rounding();
  const bool fp32 = rounding.precision == Precision::fp32;
  if (!is_random(rounding) || !(fp32 || o.tape->varies(cancelled))) return o;
  const Var terms = in.q * (rule == Rule::oja ? U : in.x);
  const Var reading = sqrt(row_sums(terms * terms) + kRootOfZero) * (rule == Rule::oja ? in.x : U);
  if (rule == Rule::oja || cancelled.columns == 1) {
    o = with_cancelled_term(o, reading, cancelled);
  } else {
    o = with_cancelled_term(o, U, row_sums(detach(terms) * cancelled));
  }
  return fp32 ? o + (round(reading) - reading) : o;
}

ChunkResult chunk_forward(Rule rule, const Activated& in, const Carried<Var>& before) {
  const Var sum = clamped_gate_sum(in.g), G = with_fp32_error(sum);
  const Var cancelled = cancellation_target(sum) + before.gate_total, gate_total = last_row(cancelled);
  const Addresses x{with_cancelled_term(in.read, in.read, cancelled),
                    with_cancelled_term(in.x, in.x, cancelled), exp(G), decay_of(G)};
  const Var start = round(before.memory);
  const Var U = corrections(rule, in, x, start);
  const Var memory = next_memory(x, before.memory, start, U, decay_to_end(in.g, sum, G));
  const Var o = with_own_write_error(rule, outputs(rule, in.q, x, cancelled, start, U), in, U, cancelled);
  return {in.late_scale == 1 ? o : in.late_scale * o,
          {with_cancelled_term(memory, memory, gate_total), gate_total}};
}

Matrices<double> chunked(Rule rule, const Head<double>& head, Tape& tape) {
  const ScanPlan plan{.transposes_state = rule != Rule::oja,
                      .gate_width = head.has(gate_name(rule)) ? head[gate_name(rule)].cols() : 0,
                      .by_token = head.has("beta") && head["beta"].cols() > 1};
  return scan(head, tape, plan, [&](const Vars& inputs, const Carried<Var>& before) {
    return chunk_forward(rule, activate(rule, head.call, inputs), before);
  });
}

}  // namespace fla_verify::recurrences
