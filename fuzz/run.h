// Whole runs of `check` and `fuzz`.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "fuzz/case_list.h"
#include "fuzz/generate.h"
#include "fuzz/pool.h"
#include "fuzz/triage.h"

namespace fla_verify {

struct RunPlan {
  std::vector<const Operator*> operators;  // empty means all that the implementation has
  CheckSettings check;
  TriageSettings triage;
  Space space;  // `extreme` is turned on for our own implementations, and `few_shapes` where they ask for it

  std::optional<int> jobs;     // workers at once; 0 means one for each core, and none a modest number
  std::vector<Entry> known;    // failures that are expected, and do not fail the run
  bool stop_at_first = false;  // failure that is not known

  std::function<void(const Report&)> on_case;        // after each, on the calling thread
  std::function<void(const CaseReport&)> on_judged;  // before that, where other long work may come between
};

struct FuzzPlan : RunPlan {
  uint64_t seed = 0;
  std::optional<int64_t> cases;                         // for each operator
  std::optional<std::chrono::duration<double>> budget;  // whichever ends first; with neither, 60 seconds
  int64_t shard = 0, shards = 1;
  std::filesystem::path memory;  // the folder that remembers failures; empty for none
};

// Runs the given cases in order in one worker or, if there are none, each operator's suite, fitted to the
// kernel.
Report run_check(const Opener& open, const RunPlan& plan, const std::vector<Case>& cases = {});

Report run_fuzz(const Opener& open, const FuzzPlan& plan);

// Opens what an --impl value names.
Opener opener_of(const std::string& implementation, const WorkerSettings& settings = {});

}  // namespace fla_verify
