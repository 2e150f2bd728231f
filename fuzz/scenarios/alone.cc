// Each call has been judged by itself, closely, from the pool as it found it. This test is coarser, and sees
// what that cannot: an error that grows from step to step, or a state that one kernel leaves and another
// misreads.
#include "fuzz/scenarios/alone.h"

#include <algorithm>
#include <cmath>

#include "reference/core/evaluate.h"
#include "reference/core/serving.h"
#include "verify/judge/laws/pieces.h"
#include "verify/judge/tolerance/noise.h"

namespace fla_verify::scenarios {
namespace {

constexpr int kNoisyRuns = 4;
constexpr double kLimit = 5;  // times the error of the worst of them

// The call with none of its serving features but the type of its states, and without its pool.
Call plain_call(const Call& call) {
  Tensors tensors;
  for (const Field& field : call.arguments()) {
    const bool of_pool = field.input->role == Role::slots || (call.pooled() && field.per_sequence());
    if (!of_pool && !field.input->serving) tensors[field.name] = call.tensor(field.name);
  }
  Options options = call.options();
  std::erase_if(options, [&](const auto& option) {
    return call.op().find_option(option.first)->serving && option.first != kStateDtype &&
           option.first != kRoundEachToken;
  });
  return Call(call.op(), std::move(tensors), options).with_final_states();
}

double distance(const Tensor& a, const Tensor& b) {
  double sum = 0;
  for (int64_t i = 0; i < a.size(); ++i) sum += tolerance::squared(a.get(i) - b.get(i));
  return std::sqrt(sum);
}

}  // namespace

void Alone::advance(const Call& call, const Sequence& sequence, int64_t token, Precision precision) {
  const Call plain = plain_call(call);
  const auto piece = [&](int64_t first, int64_t last) {
    return call_of_pieces(plain, {{sequence.batch, sequence.begin + first, sequence.begin + last + 1}});
  };
  if (!call.holds(kParentTokens)) return advance(piece(0, token), precision);
  const std::vector<int64_t> parents = parents_of(call, sequence);
  std::vector<int64_t> path;
  for (; token >= 0; token = parents[token]) path.insert(path.begin(), token);
  for (const int64_t t : path) advance(piece(t, t), precision);
}

void Alone::advance(const Call& piece, Precision precision) {
  const OutputSpec& state = resumed_state(piece.op());
  const Field& stored = *piece.find_field(state.name);
  states_.resize(1 + kNoisyRuns, Tensor(DType::fp64, stored.shape));
  precision_ = std::max(precision_, precision);
  tokens_ += piece.longest();
  for (int run = 0; run <= kNoisyRuns; ++run) {
    const Call resumed = piece.with({{state.resumes, states_[run].cast(DType::fp64)}});
    const Rounding noise{.kind = run % 2 == 0 ? Rounding::Kind::independent : Rounding::Kind::keyed,
                         .precision = std::max(precision, Precision::fp32),
                         .chunk = run <= 2 ? 64 : 128,
                         .seed = mix_bits(run, run % 2 == 0 ? tokens_ : 0)};
    states_[run] = run == 0 ? evaluate_oracle(resumed).at(state.name)
                            : evaluate_chunked(resumed, noise).at(state.name).cast(stored.dtype);
  }
}

// The floor is one rounding of the state, and those of a sum that is carried in fp32 from token to token.
double Alone::ratio(const Tensor& state) const {
  const Tensor& exact = states_.front();
  const double roundoff = format_of(std::max(precision_, precision_of(state.dtype()))).unit_roundoff +
                          format_of(Precision::fp32).unit_roundoff * tolerance::accumulation(tokens_);
  double noise = 0;
  for (const Tensor& noisy : states_) noise = std::max(noise, distance(noisy, exact));
  if (!std::isfinite(noise)) return 0;  // no kernel could store it
  const double size = distance(exact, Tensor(DType::fp64, exact.shape()));
  const double underflow = format_of(Precision::fp32).smallest_normal;
  return tolerance::ratio_of(distance(state, exact), kLimit * (noise + roundoff * size) + underflow);
}

}  // namespace fla_verify::scenarios
