#include "verify/timing/benchmark.h"

#include <algorithm>

#include "verify/check/outcome.h"
#include "verify/timing/sample.h"

namespace fla_verify {
namespace {

// A measurement whose results await the oracle.
struct Trial {
  Contender contender;
  Measurement* measurement = nullptr;
  bool backward = false;
  Candidate answer;
};

int64_t bytes_of(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += std::ssize(tensor.bytes());
  return bytes;
}

// Enters whatever goes wrong in the trial's report, and returns whether there is an answer.
bool attempt(Trial& trial, const Case& c, const Call& call) {
  CaseReport& report = trial.measurement->report;
  Run run = trial.contender.implementation->run(call, {trial.contender.variant, c.layout()});
  report.variant = trial.contender.variant = run.variant;
  if (!record_outcome(call, run, report)) return false;
  const auto is_gradient = [&](const auto& result) {
    return call.find_field(result.first)->kind == Field::Kind::gradient;
  };
  if (call.backward() && std::ranges::none_of(run.results, is_gradient)) {
    report.message = "the kernel has no backward";
    return false;
  }
  report.precision = name_of(run.precision);
  trial.answer = {std::move(run.results), run.precision};
  return true;
}

// Timing follows the run at once, while the worker still holds the buffers and the oracle is not running.
void run_pass(const Case& c, const Call& call, std::span<const Contender> contenders,
              std::vector<Measurement>& measurements, std::vector<Trial>& trials) {
  measurements.resize(contenders.size(), {.report = {.name = c.line(), .op = c.op().name}});
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    Trial trial{contenders[i], &measurements[i], call.backward()};
    if (!attempt(trial, c, call)) continue;
    const Timing timing = trial.contender.implementation->time_last_run();
    if (!timing.problem.empty()) {
      add_finding(measurements[i].report, {"error", "", "while timed: " + timing.problem});
      continue;
    }
    measurements[i].timing = timing;
    measurements[i].bytes_moved = bytes_of(call.tensors()) + bytes_of(trial.answer.results);
    trials.push_back(std::move(trial));
  }
}

void judge_trials(const Call& call, const Sample& sample, const std::vector<Trial>& trials) {
  if (trials.empty()) return;
  std::vector<Candidate> answers;
  answers.reserve(trials.size());
  for (const Trial& trial : trials) answers.push_back(trial.answer);
  const bool backward = std::ranges::any_of(trials, &Trial::backward);
  const auto verdicts = judge_sample(backward ? call : call.forward_only(), sample, answers);
  for (std::size_t i = 0; i < trials.size(); ++i) {
    CaseReport& report = trials[i].measurement->report;
    for (const TensorVerdict& verdict : verdicts[i]) {
      if (trials[i].answer.results.contains(verdict.name)) report.tensors.push_back(verdict);
      if (verdict.status == Status::inconclusive) report.message = verdict.note;
    }
    if (!is_failure(report.status)) report.status = combined_status(report.tensors);
  }
}

}  // namespace

Benchmark benchmark(const Case& c, std::span<const Contender> contenders, bool gradients, bool whole) {
  Call call = build_call(c, gradients);
  Benchmark result;
  std::vector<Trial> trials;
  run_pass(c, call.forward_only(), contenders, result.forward, trials);
  if (call.backward()) run_pass(c, call, contenders, result.both, trials);

  Sample sample = whole ? Sample::whole(call) : Sample::affordable(call);
  for (const Trial& trial : trials) sample.include_non_finite(call, trial.answer.results);
  if (call.backward() && sample.tokens < call.size("T")) {
    call = silenced_after(call, sample.tokens);
    std::erase_if(trials, [&](Trial& trial) { return trial.backward && !attempt(trial, c, call); });
  }
  judge_trials(call, sample, trials);
  result.judged = sample.describe(call);
  return result;
}

}  // namespace fla_verify
