// What the self-test finds out about one implementation of one operator.
#pragma once

#include <optional>

#include "fuzz/selftest/fronts.h"
#include "fuzz/selftest/selftest.h"

namespace fla_verify::selftest {

// The first failure of a search.
struct Catch {
  std::optional<CaseReport> failure;
  int64_t cases = 0;  // that ran, the failing one included
};

struct MutantTrial {
  std::string kind;
  const Operator* op = nullptr;
  std::optional<bool> usual_test_fails;  // none if the run was interrupted first
  Catch by_suite;
  std::vector<Catch> by_seed;
};

// `fuzz` runs only if `check` misses, and neither if the fault cannot show.
struct FrontTrial {
  std::string kind;
  const Front* front = nullptr;
  Catch by_suite, by_fuzz;
};

// Counts of cases.
struct Tally {
  int64_t passed = 0, inconclusive = 0, skipped = 0;
  std::vector<CaseReport> alarms;
  double worst_ratio = 0;  // of a pass

  int64_t judged() const { return passed + inconclusive + std::ssize(alarms); }
  void add(const Tally& other);
};

struct ControlTrial {
  std::string name;
  const Operator* op = nullptr;
  std::vector<Tally> parts;  // one for each seed and shard
};

// One run at one friendly shape in fresh memory, failing at 0.5% RMS error in an output or 2% in a gradient.
bool fails_usual_test(const std::string& implementation, const Operator& op);

// These three are `check` and `fuzz` as a user runs them, on one worker.
Catch search_suite(const SelftestPlan& plan, const std::string& implementation, const Operator& op);
Catch search_fuzz(const SelftestPlan& plan, const std::string& implementation, const Operator& op,
                  uint64_t seed);
Tally count_alarms(const SelftestPlan& plan, const std::string& implementation, const Operator& op,
                   uint64_t seed, int64_t shard, int64_t shards);

void search_behind_front(const SelftestPlan& plan, const std::string& implementation, FrontTrial& trial);

// Adds the tables, the cases and the headline.
void present(const SelftestPlan& plan, const std::vector<MutantTrial>& mutants,
             const std::vector<FrontTrial>& fronts, const std::vector<ControlTrial>& controls,
             Report& report);

}  // namespace fla_verify::selftest
