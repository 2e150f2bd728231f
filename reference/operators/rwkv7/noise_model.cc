// RWKV-7 a chunk at a time. With M = S^T before the chunk, G the running sum of its gates, and G' that sum
// without each token's own gate:
//
//   P(x)_ij = sum_c a_ic x_jc exp(G'_ic - G_jc)   for j < i, else 0
//   U  = (I - P(b))^-1 (P(k) V + (a exp G') M^T)
//   O  = (r exp G) M^T + scores(r, k) V + scores(r, b) U
//   M <- M exp(G_last) + V^T (k exp(G_last - G)) + U^T (b exp(G_last - G))
//
// Token i + 1's a reads the state that token i's r does, so P is a shifted matrix of scores.
#include "reference/recurrences/noise_model.h"

#include "reference/noise/gates.h"
#include "reference/operators/rwkv7/rwkv7.h"

namespace fla_verify::dplr {
namespace {

using recurrences::Rule;

Var filled_row(Var like, double value) {
  return like.tape->constant(Matrix<double>::Constant(1, like.columns, value));
}

// Row i is x's row i - 1, or its row i + 1.
Var earlier_rows(Var x, double first) { return rows_of(join_rows({filled_row(x, first), x}), 0, x.rows); }
Var later_rows(Var x) { return rows_of(join_rows({x, filled_row(x, 0)}), 1, x.rows); }

ChunkResult chunk_forward(double scale, const Vars& in, const Carried<Var>& before) {
  const Var sum = clamped_gate_sum(in.at("w")), G = with_fp32_error(sum), from_start = exp(G);
  const Var cancelled = cancellation_target(sum) + before.gate_total, gate_total = last_row(cancelled);
  const auto gated = [&](Var x) { return with_cancelled_term(x, x, cancelled); };
  const Decay decay = decay_of(G);
  const Var start = round(before.memory), scaled = scale * in.at("r");
  const Var r = gated(scaled), k = gated(in.at("k")), b = gated(in.at("b")), v = round(in.at("v"));

  // Kernels form G' as G - w, which differs from the token before's G by an fp32 error.
  const Var a = gated(in.at("a")) * exp(with_fp32_error(detach(sum)) - detach(sum));
  const Var next_a = round(later_rows(a));
  const Var T = unit_lower_inverse(-earlier_rows(scores(decay, next_a, round(b)), 0));
  const Var written = matmul(round(earlier_rows(scores(decay, next_a, round(k)), 0)), v);
  const Var U = recurrences::solve_corrections(T, -(a * earlier_rows(from_start, 1)), written, start);

  const auto read = [&](Var x, Var y) { return round(matmul(round(scores(decay, round(r), round(x))), y)); };
  Var o = round(matmul(round(r * from_start), transpose(start)));
  o = with_own_write_error(Rule::linear, o + read(k, v), {.q = scaled, .x = in.at("k")}, v, cancelled);
  o = with_own_write_error(Rule::linear, o + read(b, U), {.q = scaled, .x = in.at("b")}, U, cancelled);

  const Var to_end = decay_to_end(in.at("w"), sum, G);
  const Var kept = recurrences::next_memory({a, k, from_start, decay}, before.memory, start, v, to_end);
  const Var memory = kept + round_cotangent(matmul(transpose(U), round(b * to_end)));
  return {o, {with_cancelled_term(memory, memory, gate_total), gate_total}};
}

}  // namespace

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  const double scale = head.call.number("scale");
  return scan(head, tape, {.transposes_state = true, .gate_width = head.call.size("K")},
              [&](const Vars& in, const Carried<Var>& before) { return chunk_forward(scale, in, before); });
}

}  // namespace fla_verify::dplr
