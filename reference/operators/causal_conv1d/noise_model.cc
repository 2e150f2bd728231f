// The convolution as PyTorch runs it in a 16-bit type, which rounds the sum and then its activation. Fused
// kernels keep the rounded sum for their backward. The memory is the last W inputs, as rows.
#include "reference/noise/scan.h"
#include "reference/operators/causal_conv1d/causal_conv1d.h"

namespace fla_verify::convolution {

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  const Index W = head.call.size("W");
  return scan(head, tape, {.transposes_state = true}, [&](const Vars& in, const Carried<Var>& before) {
    const Index T = in.at("x").rows;
    const Var X = join_rows({before.memory, in.at("x")}), weight = transposed(round(in.at("weight")));
    const auto tap = [&](Index w) { return round(rows_of(X, 1 + w, T)) * rows_of(weight, w, 1); };
    Var y = tap(0);
    for (Index w = 1; w < W; ++w) y = y + tap(w);
    if (in.contains("bias")) y = y + round(in.at("bias"));
    y = round(y);
    if (head.call.holds("activation")) y = round(y * sigmoid(y));
    if (in.contains("residual")) y = y + in.at("residual");
    return ChunkResult{y, {rows_of(X, T, W), before.gate_total}};
  });
}

}  // namespace fla_verify::convolution
