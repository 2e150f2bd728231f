#include "verify/explain/norms.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "reference/core/evaluate.h"
#include "verify/explain/causes.h"
#include "verify/findings/report.h"
#include "verify/formats/conventions/descriptions.h"

namespace fla_verify {
namespace {

using Observations = std::vector<Observation>;

// Epsilons are tried as 10^-decade, the commonest first.
constexpr std::array kDecades = {6, 12, 5, 8, 4, 7, 9, 10, 3, 2, 11, 13, 14, 15, 16, 18, 20, 24, 30};
constexpr int kShortestDecade = 13, kShortestFp16Decade = 6;  // of a probe's rows

// Unless one of these epsilons leaves less than kImproved of the squared error, the norm is not at fault.
constexpr std::array kTrialEpsilons = {1e-24, 1e-12, 1e-8, 8e-7, 1e-6, 1.3e-6, 1e-5, 1e-3};
constexpr double kImproved = 0.95;

double rounded(double number, int digits) { return std::stod(fmt::format("{:.{}e}", number, digits - 1)); }

std::vector<const Field*> normalised_inputs(const Call& call) {
  std::vector<const Field*> fields;
  for (const Field& field : call.arguments()) {
    const InputSpec* input = field.input;
    if (input == nullptr || input->role == Role::gate || input->role == Role::step) continue;
    if (!input->raw_when.empty() && call.holds(input->raw_when)) fields.push_back(&field);
  }
  return fields;
}

Tensor with_row_length(const Tensor& tensor, double length) {
  std::vector<double> values = tensor.values();
  const int64_t width = tensor.shape().back();
  for (auto row = values.begin(); row != values.end(); row += width) {
    const double own = std::sqrt(std::inner_product(row, row + width, row, 0.0));
    std::transform(row, row + width, row,
                   [&](double x) { return length * (std::isnormal(own) ? x / own : 1 / std::sqrt(width)); });
  }
  return {tensor.dtype(), tensor.shape(), values};
}

Call with_norm(const Call& call, const Norm& norm) {
  return described_by(judged_description(call.op(), norm.applied_to({})), call.tensors(), call.options());
}

struct Fit {
  Norm norm;
  double error;
};

// The sum over all results of their squared error, relative to their size: each adds at most 2.
double error(const Observations& observations, const Norm& norm) {
  double total = 0;
  for (const auto& [call, answer] : observations) {
    const Tensors truth = evaluate_oracle(with_norm(call, norm));
    for (const auto& [name, tensor] : answer.results) {
      const Misfit sums = misfit(call, name, tensor, truth.at(name));
      if (sums.given + sums.exact > 0) total += sums.square / (sums.given + sums.exact);
    }
  }
  return total;
}

// A probe may be inconclusive, since its rows are at the edge of their type. The first call may not.
bool all_pass(const Observations& observations, const Norm& norm) {
  return std::ranges::all_of(observations, [&](const Observation& seen) {
    const Status status = combined_status(judge(with_norm(seen.call, norm), seen.answer));
    return status == Status::pass || (status != Status::fail && &seen != &observations.front());
  });
}

// The epsilon of least error within a factor of 10, by steps that shrink in the exponent.
Fit refined(const Observations& observations, Fit best) {
  constexpr int kSteps = 12;
  double factor = 10;
  for (int step = 0; step < kSteps; ++step) {
    factor = std::sqrt(factor);
    for (const double epsilon : {best.norm.epsilon * factor, best.norm.epsilon / factor}) {
      const Norm norm = {best.norm.formula, epsilon};
      if (const double left = error(observations, norm); left < best.error) best = {norm, left};
    }
  }
  return best;
}

}  // namespace

std::vector<Call> norm_probes(const Call& call) {
  const std::vector<const Field*> fields = normalised_inputs(call);
  if (fields.empty()) return {};
  Tensors changed;
  for (const Field* field : fields) changed[field->name] = with_row_length(call.tensor(field->name), 1);
  const Field& probed = *fields.front();
  std::vector<Call> probes = {call};
  const int decades = probed.dtype == DType::fp16 ? kShortestFp16Decade : kShortestDecade;
  for (int decade = 1; decade <= decades; ++decade) {
    changed[probed.name] = with_row_length(call.tensor(probed.name), std::pow(10.0, -decade));
    probes.push_back(call.with(changed));
  }
  return probes;
}

std::optional<Norm> fitting_norm(const Observations& observations) {
  const Call& first = observations.front().call;
  if (normalised_inputs(first).empty()) return std::nullopt;
  const Norm own = {norm_formula(first), norm_epsilon(first)};
  const double own_error = error(observations, own);
  const auto improves = [&](double epsilon) {
    return error(observations, {.epsilon = epsilon}) < kImproved * own_error;
  };
  if (std::ranges::none_of(kTrialEpsilons, improves) || all_pass(observations, own)) return std::nullopt;

  // Judging costs ten times what the error does, so it is kept for those that explain most of it.
  const auto explains = [&](double left) { return left < own_error / 4; };
  std::map<NormFormula, Fit> best;
  for (const int decade : kDecades) {
    for (const NormSpelling& spelling : kNormFormulas) {
      const Norm norm = {spelling.formula, rounded(std::pow(10.0, -decade), 1)};
      const Fit fit = {norm, error(observations, norm)};
      if (explains(fit.error) && all_pass(observations, norm)) return norm;
      Fit& kept = best.try_emplace(norm.formula, fit).first->second;
      if (fit.error < kept.error) kept = fit;
    }
  }
  for (const auto& [formula, start] : best) {
    const Fit fit = refined(observations, start);
    for (int digits = 1; digits <= 4 && explains(fit.error); ++digits) {
      if (const Norm norm = {formula, rounded(fit.norm.epsilon, digits)}; all_pass(observations, norm))
        return norm;
    }
  }
  return std::nullopt;
}

}  // namespace fla_verify
