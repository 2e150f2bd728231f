#include "verify/explain/narrow_state.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "reference/core/evaluate.h"
#include "reference/core/serving.h"
#include "verify/explain/causes.h"
#include "verify/judge/tolerance/rows.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// Whether every state that the kernel stored has a value of this type, and not all are 0. Looser limits
// would fit many a real fault, so nothing is said without this evidence.
bool is_stored_in(DType dtype, const Call& call, const Field& field, const Tensor& states) {
  bool exact = true, zero = true;
  tolerance::Rows(call, field).for_each(states, states.cast(dtype), [&](int64_t, auto given, auto narrowed) {
    exact &= std::ranges::equal(given, narrowed);
    zero &= std::ranges::all_of(given, [](double x) { return x == 0; });
  });
  return exact && !zero;
}

// Whether nearly every stored value that differs from the exact one lies nearer to 0.
bool is_truncated(const Call& call, const Field& field, const Tensor& states) {
  constexpr int64_t kEnough = 30, kOdds = 10;
  int64_t smaller = 0, larger = 0;
  const Tensor exact = evaluate_oracle(call.forward_only()).at(field.name);
  tolerance::Rows(call, field).for_each(states, exact, [&](int64_t, auto stored, auto wanted) {
    for (size_t i = 0; i < stored.size(); ++i) {
      smaller += std::abs(stored[i]) < std::abs(wanted[i]) ? 1 : 0;
      larger += std::abs(stored[i]) > std::abs(wanted[i]) ? 1 : 0;
    }
  });
  return smaller >= kEnough && smaller > kOdds * larger;
}

std::string advice(DType dtype, bool each_token) {
  return fmt::format(
      "it keeps its state in {0}{1}, and is right otherwise. If that is meant, declare it with --set "
      "{2}={0}{3}, or "
      "with {2}=\"{0}\"{4} in Python",
      name_of(dtype), each_token ? ", rounded after each token" : "", kStateDtype,
      each_token ? fmt::format(" --set {}=true", kRoundEachToken) : "",
      each_token ? fmt::format(", {}=True", kRoundEachToken) : "");
}

}  // namespace

std::string narrow_state_cause(const Call& call, const Candidate& candidate) {
  if (!contains(serving_features(call.op()), kStateDtype) || call.holds(kRoundEachToken)) return "";
  const OutputSpec& state = resumed_state(call.op());
  const auto given = candidate.results.find(state.name);
  if (given == candidate.results.end()) return "";

  std::vector<DType> types{DType::fp8_e5m2, DType::fp8_e4m3, DType::bf16, DType::fp16};
  if (const std::optional<DType> declared = declared_state_dtype(call)) types = {*declared};
  for (const DType dtype : types) {
    if (!is_stored_in(dtype, call, *call.find_field(state.name), given->second)) continue;
    Call narrow = call.with_option(kStateDtype, std::string(name_of(dtype)));
    if (const Tensor* start = call.find(state.resumes))
      narrow = narrow.with({{state.resumes, start->cast(dtype)}});
    Candidate answer{{}, candidate.precision};
    for (const Field& field : narrow.results()) {
      if (candidate.results.contains(field.name))
        answer.results[field.name] = candidate.results.at(field.name).cast(field.dtype);
    }
    if (!declared_state_dtype(call) && passes(narrow, answer)) return advice(dtype, false);
    if (!passes(narrow.with_option(kRoundEachToken, "true"), answer)) continue;
    if (is_truncated(narrow, *narrow.find_field(state.name), given->second))
      return fmt::format("it truncates its state to {}, where it should round to the nearest value",
                         name_of(dtype));

    // One token has one rounding, so only an output that is read from the rounded state can tell.
    if (call.longest() > 1 ||
        passes(narrow, {{{state.name, answer.results.at(state.name)}}, answer.precision}))
      return advice(dtype, true);
  }
  return "";
}

}  // namespace fla_verify
