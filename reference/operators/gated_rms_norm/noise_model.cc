// The norm as PyTorch layers run it: the mean is taken in fp32, and the steps around it are each rounded.
#include <vector>

#include "reference/noise/scan.h"
#include "reference/operators/gated_rms_norm/gated_rms_norm.h"

namespace fla_verify::rms_norm {
namespace {

// The gradient is a difference of two terms, which kernels form from the rounded result.
Var normalised(const Call& call, Var u) {
  const Index width = group_width(call);
  std::vector<Var> groups;
  for (Index first = 0; first < u.columns; first += width) {
    const Var group = columns_of(u, first, width);
    const Var rms = sqrt(1.0 / static_cast<double>(width) * row_sums(group * group) + call.number("eps"));
    groups.push_back(round_cotangent(group) / rms);
  }
  return round(join_columns(groups));
}

Var gated_norm(const Call& call, const Vars& in) {
  const bool gate_last = call.holds("norm_before_gate");
  const Var g = in.at("g"), s = round(call.word("activation") == "sigmoid" ? sigmoid(g) : g * sigmoid(g));
  const Var x = in.contains("residual") ? round(in.at("x") + in.at("residual")) : in.at("x");
  Var y = normalised(call, gate_last ? x : x * s);
  if (in.contains("weight")) y = round(y * round_cotangent(in.at("weight")));
  if (in.contains("bias")) y = round(y + round_cotangent(in.at("bias")));
  return gate_last ? y * s : y;
}

}  // namespace

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  return scan(head, tape, {}, [&](const Vars& in, const Carried<Var>& before) {
    return ChunkResult{gated_norm(head.call, in), before};
  });
}

}  // namespace fla_verify::rms_norm
