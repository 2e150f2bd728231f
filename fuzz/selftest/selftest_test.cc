#include "fuzz/selftest/selftest.h"

#include <gmock/gmock.h>

#include "fuzz/selftest/trials.h"
#include "verify/device/gpu.h"
#include "verify/report/terminal.h"
#include "verify/worker/implementation.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;

SelftestPlan quick_plan(const char* op) {
  return {.operators = {&find_operator(op)}, .first_seed = 1, .shrink = false, .run_suite = false, .jobs = 1};
}

TEST(Selftest, FuzzCatchesEveryKind) {
  SelftestPlan plan = quick_plan("gated_oja_rule");
  plan.kinds = mutant_kinds();
  std::erase_if(plan.kinds, [](const std::string& kind) { return kind.starts_with("cuda-"); });
  const Report report = run_selftest(plan);
  EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal(report, false);
  EXPECT_THAT(report.headline, HasSubstr("fuzz caught 25 of 25 kinds"));
}

TEST(Selftest, FuzzCatchesTheCudaKinds) {
  if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
  SelftestPlan plan = quick_plan("gated_oja_rule");
  plan.kinds = {"cuda-overwrite", "cuda-race", "cuda-hang"};
  const Report report = run_selftest(plan);
  EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal(report, false);
}

TEST(Selftest, ControlsRaiseNoAlarm) {
  const Report report =
      run_selftest({.controls = {"fp32", "unmutated"}, .first_seed = 1, .control_cases = 5, .jobs = 1});
  EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal(report, false);
  EXPECT_EQ(report.cases.size(), operators().size() + 2);
}

TEST(Selftest, AMissIsAFailure) {
  SelftestPlan plan = quick_plan("gated_delta_rule");
  plan.kinds = {"grid-limit"};
  plan.cases = 2;
  const Report report = run_selftest(plan);
  ASSERT_EQ(report.verdict(), Verdict::fail);
  EXPECT_THAT(report.cases[0].replay, HasSubstr("--impl mutant:grid-limit --seed 1 --cases 2"));
}

TEST(Selftest, AnAlarmIsAFailure) {
  SelftestPlan plan = quick_plan("gated_delta_rule");
  plan.controls = {"mutant:unwritten-memory"};
  plan.control_cases = 3;
  EXPECT_EQ(run_selftest(plan).verdict(), Verdict::fail);
}

TEST(Selftest, NothingTriedIsNoPass) {
  SelftestPlan plan = quick_plan("gla");
  plan.kinds = {"carry-decay"};
  EXPECT_EQ(run_selftest(plan).verdict(), Verdict::inconclusive);
}

TEST(Selftest, AnInterruptedRunMissesNothing) {
  SelftestPlan plan = quick_plan("gated_delta_rule");
  plan.kinds = {"carry-decay"};
  plan.interrupted = [] { return true; };
  EXPECT_EQ(run_selftest(plan).verdict(), Verdict::inconclusive);
}

TEST(UsualTest, CatchesOnlyWhatShowsAtItsShape) {
  EXPECT_TRUE(selftest::fails_usual_test("mutant:option-path", find_operator("based")));
  EXPECT_FALSE(selftest::fails_usual_test("mutant:carry-decay", find_operator("gated_oja_rule")));
}

}  // namespace
}  // namespace fla_verify
