// The verifier's test of itself: does it catch planted faults, and does it leave correct kernels alone?
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "reference/core/operator.h"
#include "verify/findings/report.h"

namespace fla_verify {

struct SelftestPlan {
  std::vector<std::string> kinds;          // of mutant
  std::vector<std::string> controls;       // correct implementations: of control_names(), or --impl values
  std::vector<const Operator*> operators;  // empty means all

  uint64_t first_seed = 0;
  int64_t seeds = 1;           // each mutant must be caught on every one
  int64_t cases = 500;         // within which it must be caught
  int64_t control_cases = 40;  // for each control, operator and seed
  bool bare = true;            // whether the mutants are tried as they are
  bool shrink = true;          // the first seed's catch, and false alarms
  bool run_suite = true;       // also try each mutant on the fixed suite of `check`
  bool fronts = false;         // and behind each narrow front, on the first seed
  int jobs = 0;                // 0 means one for each core

  std::function<bool()> interrupted = [] { return false; };
  std::function<void(int64_t done, int64_t total)> on_progress = [](int64_t, int64_t) {};
};

// The controls that need no GPU.
std::vector<std::string> control_names();

// A report with a table of catches and one of false alarms. Its cases are one for each mutant and each
// control of an operator; a mutant's passes if it was caught.
Report run_selftest(const SelftestPlan& plan);

}  // namespace fla_verify
