// What `check` and `fuzz` share: the workers, the triage of failures, the known list and the report.
#pragma once

#include <atomic>
#include <chrono>
#include <string>

#include "verify/check/run.h"

namespace fla_verify {

class Runner {
 public:
  Runner(const std::string& command, const Opener& open, const RunPlan& plan);

  Report& report() { return report_; }
  const std::vector<const Operator*>& operators() const { return operators_; }
  const Space& space() const { return space_; }

  std::vector<Limits> limits_of(const Operator& op);  // one for each variant

  // Cases in place of those of the report, from `first` on, that a variant declined. None is in it already.
  std::vector<Case> refit_declined(size_t first);

  // Leaves out an operator that the implementation has no kernel for, with one skipped case to say so.
  std::vector<const Operator*> runnable_operators();

  // Cases that must run in order, in one worker.
  void run_in_order(const std::vector<Case>& cases, std::shared_ptr<HeadStart> on_first);
  void replay_known();
  void replay_remembered(const std::vector<Entry>& entries);  // with the run's fixed keys
  void run(const std::function<std::optional<Job>()>& next);
  void run(const std::vector<Job>& jobs);

  // The series of large.h, for about that long. `values` gives each of them the keys that it does not
  // aim at. Under a budget, no case starts once that time is over. The `first` jobs lead, and no worker waits
  // for their triage.
  void run_large(const std::vector<const Operator*>& operators, std::chrono::duration<double> time,
                 const std::function<Case(const Operator&)>& values, std::vector<Job> first = {});

  void note(const std::string& text);  // once, unless it is empty

  void set_budget(std::chrono::duration<double> budget) { budget_ = budget; }
  bool out_of_time() const { return budget_ && elapsed() > *budget_; }
  bool stopped() const { return found_ || plan_.triage.interrupted(); }  // these two from any thread

  Report finish();

 private:
  std::chrono::duration<double> elapsed() const { return std::chrono::steady_clock::now() - start_; }
  void consume(Judged judged);
  void examine(const Judged& judged, CaseReport& report);
  void advise_on_error(CaseReport& report);
  void add(CaseReport report);

  // In runner_lists.cc.
  // Its last case, if the run has its operator. With `seek`, under a configuration that fails it, if any
  // does.
  std::optional<Judged> replay(const Entry& entry, bool seek = true);
  std::vector<Judged> failing_spared(const Entry& entry, const std::string& variant);
  void require_excuse(Judged judged, const std::string& complaint);

  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  const Opener& open_;
  const RunPlan& plan_;
  std::shared_ptr<Implementation> implementation_;
  Worker worker_;
  Triage triage_;
  Report report_;
  Space space_;
  std::vector<const Operator*> operators_;
  std::optional<std::chrono::duration<double>> budget_;
  std::atomic<bool> found_ = false;
  Pool pool_;
};

}  // namespace fla_verify
