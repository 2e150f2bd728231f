// One product of rounded keys for each chunk. Kernels apply beta before that product or after it; before is
// the coarser.
#include "reference/noise/gates.h"
#include "reference/operators/scaled_dot_kkt/scaled_dot_kkt.h"

namespace fla_verify::kkt {

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  const bool invert = head.call.holds("invert");
  return triangular::by_own_chunks(head, tape, invert ? "A_inv" : "A", [&](const Vars& in) {
    const Var k = in.at("k");
    const Var sum =
        clamped_gate_sum(in.contains("g") ? in.at("g") : tape.constant(Matrix<double>::Zero(k.rows, 1)));
    const Decay decay = decay_of(with_fp32_error(sum));
    const Var target = cancellation_target(sum);
    const Var read = round(round(in.at("beta")) * with_cancelled_term(k, k, target));
    const Var A = round(lower(scores(decay, read, round(with_cancelled_term(k, k, target))), -1));
    return invert ? unit_lower_inverse(A) : A;
  });
}

}  // namespace fla_verify::kkt
