// A whole run of `check`.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <vector>

#include "verify/check/pool.h"
#include "verify/check/triage/case_list.h"
#include "verify/check/triage/triage.h"

namespace fla_verify {

struct RunPlan {
  std::vector<const Operator*> operators;  // empty means all that the implementation has
  CheckSettings check;
  TriageSettings triage;
  Space space;  // `extreme` is turned on for our own implementations, and `few_shapes` where they ask for it

  std::chrono::duration<double> large{0};  // the time for cases of real size, which 0 leaves out

  std::optional<int> jobs;     // workers at once; 0 means one for each core, and none a modest number
  std::vector<Entry> known;    // failures that are expected, and do not fail the run
  bool stop_at_first = false;  // failure that is not known

  std::function<void(const Report&)> on_case;        // after each, on the calling thread
  std::function<void(const CaseReport&)> on_judged;  // before that, where other long work may come between
};

// Runs the given cases in order in one worker or, if there are none, each operator's suite, fitted to the
// kernel.
Report run_check(const Opener& open, const RunPlan& plan, const std::vector<Case>& cases = {});

// Opens what an --impl value names.
Opener opener_of(const std::string& implementation, const WorkerSettings& settings = {});

}  // namespace fla_verify
