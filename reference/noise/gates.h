// A chunk's gates on the tape, and the rounding that their gradient is allowed.
//
// Token i reads what token j wrote, decayed by exp(G_i - G_j). The state before the chunk counts as j = -1,
// and the one after it as i = C. The gradient of g_t is the sum of the pairs that cross t, j < t <= i, and
// each of those carries exp(g_t). Kernels reach it as a running sum, from the end, of q dq - k dk, in which
// every other pair enters twice with opposite signs. Under a steep gate those are nearly all of each term,
// so a well-arranged kernel leaves them out, or gives both copies one rounding. What remains of them is the
// error of fp32 sums.
#pragma once

#include "reference/core/tape.h"

namespace fla_verify {

// The running sum of gates that may be -inf. Each is first raised to -100, so that one huge gate does not
// swallow the rest; gradients pass as if it were not.
inline Var clamped_gate_sum(Var g) { return running_sum(g.tape->at_least(g, -100)); }

inline Var last_row(Var x) { return rows_of(x, x.rows - 1, 1); }

// The target for with_cancelled_term(), given the gates' running sum. A term's error reaches the gates up to
// its token. Beside operands narrower than fp32 it may reach all the gates of `sum`: that is what a total
// less a prefix costs.
inline Var cancellation_target(Var sum) {
  return sum.tape->rounding().precision >= Precision::tf32 ? last_row(sum) : sum;
}

// Kernels take softplus(x) as log(1 + exp(x)), often with the hardware's logarithm. Its error is then that of
// a number near 1, however small the result, until all of the result is lost.
inline Var softplus_through_log(Var x) {
  constexpr double kAllLost = 0x1p-21;
  const Var y = softplus(x), one = x.tape->constant((x.tape->value(y) / kAllLost).cwiseMin(1));
  return y + (with_fp32_error(one) - one);
}

// exp(G_last - G), whose gradient goes straight to the later gates g. G is their running `sum` with its
// error. A kernel may read G_last at the end of the padded chunk, where a parallel scan has added the same
// gates in another order, so even the last token's decay errs. Two gates have only one order.
inline Var decay_to_end(Var g, Var sum, Var G) {
  const Var own = G.rows > 2 ? join_rows({rows_of(G, 0, G.rows - 1), last_row(sum)}) : G;
  const Var decay = exp(last_row(detach(G)) - detach(own));
  return g.tape->varies(g) ? with_gradient_term(decay, decay, later_sum(g)) : decay;
}

}  // namespace fla_verify
