#include "verify/judge/tolerance/envelope.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/core/parallel.h"
#include "reference/tensor/error.h"
#include "verify/judge/tolerance/summary.h"

namespace fla_verify {
namespace {

using tolerance::GroupVerdict;

constexpr double kMemoryBytes = 1.15e9;

void check_results(const Call& call, const Candidate& candidate) {
  for (const Field& field : call.results()) {
    const auto given = candidate.results.find(field.name);
    if (given == candidate.results.end()) continue;
    const Tensor& tensor = given->second;
    if (tensor.shape() == field.shape && is_floating(tensor.dtype())) continue;
    throw InputError(
        fmt::format("{}: the result {} is {} {}", call.op().name, field.name, name_of(tensor.dtype()),
                    to_string(tensor.shape())),
        fmt::format("these inputs give a floating-point {} of shape {}", field.name, to_string(field.shape)),
        fmt::format("give it the axes [{}]", fmt::join(field.axes, ", ")));
  }
}

}  // namespace

std::vector<std::vector<TensorVerdict>> judge(const Call& call, std::span<const Candidate> candidates) {
  for (const Candidate& candidate : candidates) check_results(call, candidate);

  // With few groups, the threads are better spent on the noisy runs of each.
  const int64_t groups = call.size("H");
  const int threads = tolerance::affordable_threads(call, kMemoryBytes);
  const bool across_groups = groups >= std::min(threads, tolerance::kFamilies);
  std::vector<std::vector<std::vector<GroupVerdict>>> found(groups);  // [group][candidate][result]
  tolerance::parallel_for(groups, across_groups ? threads : 1, [&](int64_t h) {
    found[h] = tolerance::judge_group(call, h, candidates, across_groups ? 1 : threads);
  });

  std::vector<std::vector<TensorVerdict>> verdicts(candidates.size());
  for (std::size_t c = 0; c < candidates.size(); ++c) {
    for (std::size_t result = 0; result < call.results().size(); ++result) {
      const Field& field = call.results()[result];
      const auto given = candidates[c].results.find(field.name);
      if (given == candidates[c].results.end()) {
        verdicts[c].push_back({.name = field.name, .note = "not given"});
        continue;
      }
      std::vector<GroupVerdict> parts;
      parts.reserve(found.size());
      for (auto& group : found) parts.push_back(std::move(group[c][result]));
      TensorVerdict& verdict = verdicts[c].emplace_back(tolerance::summarize(call, field, parts));
      tolerance::check_idle_slots(call, field, given->second, verdict);
      tolerance::check_padding(call, field, given->second, verdict);
    }
  }
  return verdicts;
}

std::vector<TensorVerdict> judge(const Call& call, const Candidate& candidate) {
  return std::move(judge(call, std::span(&candidate, 1)).front());
}

}  // namespace fla_verify
