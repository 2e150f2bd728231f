// Mamba-2's chunked form is that of linear attention with a gate for each head: its queries are C, its keys
// B, its values x and its gates dt A, and dt scales each write.
#include "reference/recurrences/noise_model.h"

#include "reference/noise/gates.h"
#include "reference/operators/mamba2/mamba2.h"

namespace fla_verify::ssd {
namespace {

// They stay in fp32, since an exponential magnifies their error.
Var steps_of(const Call& call, const Vars& in) {
  Var dt = in.at("dt");
  if (in.contains("dt_bias")) dt = dt + in.at("dt_bias");
  if (call.holds("dt_softplus")) dt = softplus_through_log(with_fp32_error(dt));
  const StepLimits limits(call);
  const Matrix<double> given = dt.tape->value(dt);
  const Matrix<double> clamped = given.unaryExpr([&](double x) { return limits.clamp(x); });
  const Matrix<double> inside = (clamped.array() == given.array()).cast<double>();
  return dt * dt.tape->constant(inside) + dt.tape->constant(clamped - clamped.cwiseProduct(inside));
}

// A kernel may put dt on either side of the write. That matters in fp16, where the product may underflow.
ChunkResult chunk_forward(const Call& call, const Vars& in, const Carried<Var>& before) {
  const Var dt = steps_of(call, in), x = in.at("x");
  const bool on_keys = dt.tape->rounding().kind == Rounding::Kind::independent;
  const Var keys = on_keys ? dt * in.at("B") : in.at("B"), values = on_keys ? x : dt * x;
  ChunkResult result =
      chunk_forward(recurrences::Rule::linear,
                    {.q = in.at("C"), .read = keys, .x = keys, .y = values, .g = dt * in.at("A")}, before);
  if (in.contains("D")) result.o = result.o + round(x * in.at("D"));
  if (in.contains("z")) result.o = round(result.o) * round(in.at("z") * sigmoid(in.at("z")));
  return result;
}

}  // namespace

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  return scan(head, tape, {.gate_width = 1}, [&](const Vars& in, const Carried<Var>& before) {
    return chunk_forward(head.call, in, before);
  });
}

}  // namespace fla_verify::ssd
