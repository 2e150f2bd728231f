// What the self-test finds out about one implementation of one operator.
#pragma once

#include <optional>

#include "fuzz/selftest/selftest.h"
#include "verify/check/run.h"

namespace fla_verify::selftest {

// Every kind of fault is planted in this operator, and most models use it.
inline constexpr const char* kFrontOperator = "gated_delta_rule";

// A narrow front makes a mutant a kernel that takes little, as most real ones do. They are in fronts.cc.
struct Front {
  std::string name;
  std::string refused;   // limits outside which it declines a call, and which the verifier must learn
  std::string declared;  // limits that it declares
  std::string model;
  std::vector<std::string_view> lacks;  // of what some faults need

  std::string_view hides(std::string_view kind) const;  // what that fault needs and this lacks, if anything
  Opener cover(Opener open, RunPlan& plan) const;       // puts the plan and the implementation behind it
};

const std::vector<Front>& fronts();

// The first failure of a search.
struct Catch {
  std::optional<CaseReport> failure;
  int64_t cases = 0;  // that ran, the failing one included
};

// Behind a front there is one seed. There `fuzz` runs only if `check` misses, and neither if the fault cannot
// show.
struct MutantTrial {
  std::string kind;
  const Operator* op = nullptr;
  std::vector<Catch> by_seed;
  const Front* front = nullptr;
  Catch by_suite;
  std::optional<bool> usual_test_fails;  // none if the run was interrupted first
};

// Counts of cases.
struct Tally {
  int64_t passed = 0, inconclusive = 0, skipped = 0;
  std::vector<CaseReport> alarms;
  double worst_ratio = 0;  // of a pass
};

struct ControlTrial {
  std::string name;
  const Operator* op = nullptr;
  std::vector<Tally> parts;  // one for each seed and shard
};

// One run at one friendly shape in fresh memory, failing at 0.5% RMS error in an output or 2% in a gradient.
bool fails_usual_test(const std::string& implementation, const Operator& op);

// These, in present.cc, each add a table and its cases, and return a clause of the headline.
std::string present_mutants(const SelftestPlan& plan, const std::vector<MutantTrial>& trials, Report& report);
std::string present_fronts(const SelftestPlan& plan, const std::vector<MutantTrial>& trials, Report& report);
std::string present_controls(const std::vector<ControlTrial>& trials, Report& report);

}  // namespace fla_verify::selftest
