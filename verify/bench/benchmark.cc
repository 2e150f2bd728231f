#include "verify/bench/benchmark.h"

#include <chrono>
#include <deque>
#include <future>
#include <set>
#include <utility>

#include "verify/bench/sample.h"
#include "verify/execute/outcome.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

int64_t bytes_of(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += std::ssize(tensor.bytes());
  return bytes;
}

// One pass of one contender.
struct Trial {
  Contender contender;
  Layout layout = Layout::dense;
  bool backward = false;
  Measurement measurement;
  std::optional<Call> call;         // until it has run for the last time
  std::optional<Candidate> answer;  // if there is one to judge

  // Enters whatever goes wrong in the report.
  void run() {
    answer.reset();
    CaseReport& report = measurement.report;
    Run run = contender.implementation->run(*call, {contender.variant, layout});
    report.variant = contender.variant = run.variant;
    if (!record_outcome(*call, run, report)) return;
    const auto kind = [&](const auto& result) { return call->find_field(result.first)->kind; };
    if (backward && !contains(run.results, Field::Kind::gradient, kind)) {
      report.message = "the kernel has no backward";
      return;
    }
    report.precision = name_of(run.precision);
    answer = {std::move(run.results), run.precision};
  }

  // Straight after run(), while the worker still holds the buffers.
  void time() {
    if (!answer) return;
    const Timing timing = contender.implementation->time_last_run();
    if (timing.problem.empty()) {
      measurement.timing = timing;
      measurement.bytes_moved = bytes_of(call->tensors()) + bytes_of(answer->results);
    } else if (timing.abandoned) {
      measurement.report.message = timing.problem;
      answer.reset();
    } else {
      add_finding(measurement.report, {"error", "", "while timed: " + timing.problem});
      answer.reset();
    }
  }
};

// A race from its tensors to its verdicts.
class Entry {
 public:
  Entry(const Race& race, Call call) : call_(std::move(call)) {
    for (const bool backward : {false, true}) {
      if (backward && !call_->backward()) break;
      for (const Contender& contender : race.contenders) {
        trials_.push_back({.contender = contender,
                           .layout = race.c.layout(),
                           .backward = backward,
                           .measurement = {.report = {.name = race.c.line(), .op = race.c.op().name}},
                           .call = backward ? *call_ : call_->forward_only()});
      }
    }
  }

  std::span<Trial> trials() { return trials_; }

  // Adds the trials that must run again for the sample to show their gradients.
  void choose_sample(bool whole, std::vector<Trial*>& again) {
    sample_ = whole ? Sample::whole(*call_) : Sample::affordable(*call_);
    for (const Trial& trial : trials_) {
      if (trial.answer) sample_.include_non_finite(*call_, trial.answer->results);
    }
    if (!call_->backward() || sample_.tokens == call_->size("T")) return;
    call_ = silenced_after(*call_, sample_.tokens);
    for (Trial& trial : trials_) {
      if (!trial.backward || !trial.answer) continue;
      trial.call = call_;
      again.push_back(&trial);
    }
  }

  // Frees all but the sample.
  void cut() {
    std::vector<Candidate> answers;
    bool backward = false;
    for (Trial& trial : trials_) {
      trial.call.reset();
      if (!trial.answer) continue;
      answers.push_back({std::exchange(trial.answer->results, {}), trial.answer->precision});
      backward |= trial.backward;
    }
    judged_ = sample_.describe(*call_);
    if (!answers.empty()) excerpt_.emplace(backward ? *call_ : call_->forward_only(), sample_, answers);
    call_.reset();
  }

  int64_t bytes() const { return excerpt_ ? bytes_of(excerpt_->call().tensors()) : 0; }

  Benchmark judge() {
    const auto verdicts = excerpt_ ? excerpt_->judge() : std::vector<std::vector<TensorVerdict>>();
    Benchmark result{.judged = judged_};
    auto next = verdicts.begin();
    for (Trial& trial : trials_) {
      CaseReport& report = trial.measurement.report;
      if (trial.answer) {
        report.tensors = *next++;
        for (const TensorVerdict& verdict : report.tensors) {
          if (verdict.status == Status::inconclusive) report.message = verdict.note;
        }
        if (!is_failure(report.status)) report.status = combined_status(report.tensors);
      }
      (trial.backward ? result.both : result.forward).push_back(trial.measurement);
    }
    return result;
  }

 private:
  std::optional<Call> call_;
  std::vector<Trial> trials_;
  Sample sample_;
  std::string judged_;
  std::optional<Excerpt> excerpt_;
};

// Adds the time that `work` takes.
void charge(double& seconds, const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

class Schedule {
 public:
  Schedule(std::span<const Heat> heats, const BenchmarkSettings& settings)
      : heats_(heats), settings_(settings) {}

  Phases run(const std::function<void(std::span<const Benchmark>)>& done) {
    constexpr int64_t kMostWaitingBytes = int64_t{2} << 30;
    std::size_t reported = 0;
    bool last = heats_.empty();
    for (std::size_t heat = 0; !last; ++heat) {
      measure(heat);
      int64_t bytes = 0;
      for (const Entry& entry : waiting_) bytes += entry.bytes();
      last = heat + 1 == heats_.size() || settings_.interrupted();
      if (!last && std::ssize(waiting_) < settings_.jobs && bytes < kMostWaitingBytes) continue;
      std::vector<Benchmark> outcomes(waiting_.size());
      for_each(phases_.judging, waiting_.size(), [&](std::size_t i) { outcomes[i] = waiting_[i].judge(); });
      waiting_.clear();
      for (std::size_t first = 0; reported <= heat; first += heats_[reported++].size()) {
        done(std::span(outcomes).subspan(first, heats_[reported].size()));
      }
    }
    return phases_;
  }

 private:
  bool overlaps() const { return settings_.jobs > 1; }

  void for_each(double& seconds, std::size_t count, const std::function<void(std::size_t)>& work) const {
    charge(seconds, [&] {
      std::vector<std::future<void>> futures(count);
      for (std::size_t i = 0; i < count; ++i)
        futures[i] = std::async(overlaps() ? std::launch::async : std::launch::deferred, work, i);
      for (std::future<void>& future : futures) future.get();
    });
  }

  std::vector<Call> make_calls(std::size_t heat) const {
    return mapped(heats_[heat], [](const Race& race) { return build_call(race.c, race.gradients); });
  }

  void measure(std::size_t heat) {
    std::vector<Call> calls;
    charge(phases_.making, [&] { calls = next_calls_.valid() ? next_calls_.get() : make_calls(heat); });
    std::vector<Entry*> entries;
    std::vector<Trial*> forward, both, again;
    for (std::size_t i = 0; i < calls.size(); ++i) {
      entries.push_back(&waiting_.emplace_back(heats_[heat][i], std::move(calls[i])));
      for (Trial& trial : entries.back()->trials()) (trial.backward ? both : forward).push_back(&trial);
    }
    if (both.empty()) std::swap(forward, both);
    run_trials(forward, true);
    if (overlaps() && heat + 1 < heats_.size()) {  // beside the longer pass
      next_calls_ = std::async(std::launch::async, [this, heat] { return make_calls(heat + 1); });
    }
    run_trials(both, true);
    for (Entry* entry : entries)
      charge(phases_.judging, [&] { entry->choose_sample(settings_.whole, again); });
    run_trials(again, false);
    for_each(phases_.judging, entries.size(), [&](std::size_t i) { entries[i]->cut(); });
  }

  // In rounds, since an implementation can time only its last run.
  void run_trials(std::vector<Trial*> left, bool timed) {
    while (!left.empty()) {
      std::set<Implementation*> busy;
      std::vector<Trial*> round, later;
      for (Trial* trial : left) {
        (busy.insert(trial->contender.implementation).second ? round : later).push_back(trial);
      }
      left = later;
      for_each(phases_.running, round.size(), [&](std::size_t i) { round[i]->run(); });
      if (!timed) continue;
      if (next_calls_.valid()) charge(phases_.making, [&] { next_calls_.wait(); });
      for (Trial* trial : round) charge(phases_.timing, [&] { trial->time(); });
    }
  }

  std::span<const Heat> heats_;
  BenchmarkSettings settings_;
  Phases phases_;
  std::deque<Entry> waiting_;  // for the oracle
  std::future<std::vector<Call>> next_calls_;
};

}  // namespace

Phases benchmark(std::span<const Heat> heats, const BenchmarkSettings& settings,
                 const std::function<void(std::span<const Benchmark>)>& done) {
  return Schedule(heats, settings).run(done);
}

}  // namespace fla_verify
