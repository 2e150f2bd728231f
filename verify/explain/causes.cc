#include "verify/explain/causes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/core/evaluate.h"
#include "verify/explain/narrow_state.h"
#include "verify/explain/norms.h"
#include "verify/judge/tolerance/rows.h"
#include "verify/plugin/strided.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// A mistake must explain at least this much of the squared error before the envelope is spent on it.
constexpr double kExplained = 0.75;
constexpr int64_t kFewestElements = 4;  // with fewer, some factor always fits

double squared_error(const Call& call, const Tensors& results, const Tensors& truth) {
  double total = 0;
  for (const auto& [name, tensor] : results) {
    const Misfit sums = misfit(call, name, tensor, truth.at(name));
    total += sums.square / (sums.given + 1e-300);
  }
  return total;
}

bool has_shapes(const Call& call, const Tensors& results) {
  return std::ranges::all_of(results, [&](const auto& entry) {
    const Field* field = call.find_field(entry.first);
    return field != nullptr && field->shape == entry.second.shape();
  });
}

// Whether the results that passed would fail, had the whole kernel made this mistake.
bool contradicts(const Mistake& mistake, const Candidate& right) {
  const Candidate seen{mistake.undo ? mistake.undo(right.results) : right.results, right.precision};
  if (seen.results.empty() || !has_shapes(mistake.call, seen.results)) return false;
  return contains(judge(mistake.call, seen), Status::fail, &TensorVerdict::status);
}

bool is_zero(const Call& call, const std::string& name, const Tensor& tensor) {
  return tolerance::signal_of(tolerance::Rows(call, *call.find_field(name)), tensor).peak == 0;
}

// The first failing result, if it is zero or the exact one times a constant.
std::string wrong_factor(const Call& call, const Candidate& wrong, const std::string& name,
                         const Tensor& truth) {
  const Tensor& tensor = wrong.results.at(name);
  if (is_zero(call, name, tensor)) return name + " is all zeros";
  const Misfit sums = misfit(call, name, tensor, truth);
  const double factor = 1 + sums.product / sums.exact;
  if (!std::isnormal(factor) || tensor.size() < kFewestElements) return "";
  const Precision precision = std::max(wrong.precision, precision_of(tensor.dtype()));
  const Candidate scaled{{{name, map_values(tensor.cast(DType::fp64), [&](double x) { return x / factor; })}},
                         precision};
  const Candidate unscaled{{{name, tensor}}, precision};
  if (!passes(call, scaled) || passes(call, unscaled)) return "";
  return fmt::format("{} matches the exact result times {:.4g}", name, factor);
}

}  // namespace

Misfit misfit(const Call& call, const std::string& name, const Tensor& result, const Tensor& truth) {
  const auto sum = [](const std::vector<double>& rows) { return std::reduce(rows.begin(), rows.end()); };
  const tolerance::Rows rows(call, *call.find_field(name));
  const tolerance::Moments errors = tolerance::error_moments(rows, result, truth);
  return {sum(errors.square), sum(errors.product), sum(tolerance::signal_of(rows, truth).power),
          sum(tolerance::signal_of(rows, result).power)};
}

bool passes(const Call& call, const Candidate& candidate) {
  return std::ranges::all_of(judge(call, candidate), [&](const TensorVerdict& verdict) {
    return verdict.status == Status::pass || !candidate.results.contains(verdict.name);
  });
}

std::string find_cause(const Call& full, const Candidate& candidate,
                       const std::vector<TensorVerdict>& verdicts) {
  // Wrong outputs come first: the gradients of a wrong forward say nothing more.
  Candidate wrong{{}, candidate.precision};
  std::string first;
  bool forward = false;
  for (const TensorVerdict& verdict : verdicts) {
    if (verdict.status != Status::fail) continue;
    const bool output = full.find_field(verdict.name)->kind == Field::Kind::output;
    forward |= output;
    if (forward && !output) continue;
    if (verdict.test == "finite") return verdict.cause.empty() ? "" : verdict.note;
    if (first.empty()) first = verdict.name;
    wrong.results[verdict.name] = candidate.results.at(verdict.name);
  }
  if (first.empty()) return "";

  const Call call = forward ? full.forward_only() : full;
  if (std::string cause = forward ? narrow_state_cause(call, candidate) : ""; !cause.empty()) return cause;
  const Tensors truth = evaluate_oracle(call);
  const double error = squared_error(call, wrong.results, truth);
  Candidate right{{}, candidate.precision};
  for (const TensorVerdict& verdict : verdicts) {
    if (verdict.status != Status::pass) continue;  // a gradient that was declined is no field of the call
    if ((full.find_field(verdict.name)->kind == Field::Kind::output) == forward)
      right.results[verdict.name] = candidate.results.at(verdict.name);
  }
  std::vector<std::string> fitting, partly;  // `partly`: only the wrong results show it
  for (const Mistake& mistake : known_mistakes(call)) {
    const Candidate seen{mistake.undo ? mistake.undo(wrong.results) : wrong.results, wrong.precision};
    if (!has_shapes(mistake.call, seen.results)) continue;
    const double left = squared_error(mistake.call, seen.results, evaluate_oracle(mistake.call));
    if (left <= (1 - kExplained) * error && passes(mistake.call, seen))
      (contradicts(mistake, right) ? partly : fitting).push_back(mistake.description);
  }
  if (fitting.empty()) {
    Candidate all = wrong;
    all.results.insert(right.results.begin(), right.results.end());
    if (const std::optional<Norm> norm = fitting_norm({{call, all}})) fitting.push_back(norm->description());
  }
  if (!fitting.empty()) return fmt::format("it matches with {}", fmt::join(fitting, ", and also with "));
  if (partly.empty() || is_zero(call, first, wrong.results.at(first)))
    return wrong_factor(call, wrong, first, truth.at(first));
  const auto names = mapped(wrong.results, [](const auto& result) { return result.first; });
  return fmt::format("only {} {} with {}", join_words(names), names.size() == 1 ? "matches" : "match",
                     fmt::join(partly, ", and also with "));
}

}  // namespace fla_verify
