#include "fuzz/selftest/selftest.h"

#include <gmock/gmock.h>

#include "fuzz/selftest/trials.h"
#include "verify/check/checker/checker.h"
#include "verify/execute/device/gpu.h"
#include "verify/execute/implementation.h"
#include "verify/execute/installation.h"
#include "verify/report/terminal.h"

namespace fla_verify {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::StartsWith;

SelftestPlan quick_plan(const char* op) {
  return {.operators = {&find_operator(op)}, .first_seed = 1, .shrink = false, .run_suite = false, .jobs = 1};
}

// A small case that shows each kind on gated_oja_rule.
constexpr std::pair<const char*, const char*> kWitnesses[] = {
    {"dead-row-exp", "T=50 gate=fast"},
    {"tail-last-row", "T=2"},
    {"overread", "T=1 V=3"},
    {"overwrite", "T=1"},
    {"unwritten-memory", "T=17"},
    {"sign-as-mask", "T=2 gate=none"},
    {"factored-decay-range", "T=64 gate=fast"},
    {"sum-cancellation", "T=64 cotangent=fading dtype=fp32 output_final_state=false"},
    {"rounded-cancellation", "T=64 gate=steep"},
    {"unstable-inverse", "T=64 dtype=fp32 keys=repeated beta=near_one gate=weak"},
    {"narrow-intermediate", "T=1 dtype=fp32"},
    {"norm-epsilon", "T=8 use_k_l2norm=true values=tiny"},
    {"carry-decay", "T=64 dtype=fp16"},
    {"state-handoff", "T=2"},
    {"sequence-boundary", "lengths=9,1"},
    {"empty-sequence", "lengths=0,1"},
    {"head-mapping", "T=1 H=2 HV=4"},
    {"kv-axis-mixup", "T=1 H=2 K=1 V=2"},
    {"layout-assumed", "T=2 H=2 layout=head_first"},
    {"index-overflow", "T=2"},
    {"grid-limit", "T=1 K=1 V=1 copies=65536 without=gv,beta,initial_state,dfinal_state"},
    {"split-reduction", "T=1 V=65"},
    {"sync-hazard", "T=1000 H=4 K=2 V=2"},
    {"config-dependent", "T=40 K=1 V=129 dtype=fp16"},
    {"option-path", "T=8 without=gv dtype=fp16"},
    {"stale-cache", "lengths=1,2"},
};

constexpr std::pair<const char*, const char*> kServingWitnesses[] = {
    {"none-accepted", "B=2 T=3 K=8 V=8 with=state_indices,num_accepted_tokens accepted=none"},
    {"states-by-slot", "B=2 T=3 K=8 V=8 with=state_indices output_token_states=true"},
    {"stale-slot", "B=2 T=1 K=8 V=8 with=state_indices,has_initial_state"},
    {"tree-as-chain", "T=3 K=8 V=8 with=parent_tokens"},
    {"store-in-place", "T=1 K=8 V=8 with=state_indices,final_state_indices"},
    {"early-checkpoint", "T=64 K=8 V=8 checkpoint_interval=64"},
    {"dense-pool", "B=2 T=1 K=8 V=8 with=state_indices,has_initial_state layout=paged"},
};

constexpr std::pair<const char*, const char*> kLayerWitnesses[] = {
    {"offsets-in-a-batch", "causal_conv1d lengths=16,16 D=4"},
    {"short-window", "causal_conv1d T=2 D=4"},
    {"no-removal", "rwkv7 T=16 K=4 V=4"},
    {"ungated-gradient", "gated_rms_norm T=1 D=4"},
};

Status status_of(Implementation& implementation, const std::string& keys) {
  return check_case(implementation, Case::parse("gated_oja_rule " + keys)).front().status;
}

TEST(Mutants, EachFailsWhereTheUnmutatedKernelPasses) {
  const auto unmutated = open_implementation(installed_library("libfla_verify_unmutated.so"));
  std::vector<std::string> untried = mutant_kinds();
  for (const auto& [kind, keys] : kWitnesses) {
    EXPECT_TRUE(is_failure(status_of(*open_implementation(std::string("mutant:") + kind), keys))) << kind;
    EXPECT_EQ(status_of(*unmutated, keys), Status::pass) << kind;
    std::erase(untried, kind);
  }
  const auto control = open_implementation(installed_library("libfla_verify_controls.so"));
  for (const auto& [kind, keys] : kServingWitnesses) {
    EXPECT_TRUE(is_failure(status_of(*open_implementation(std::string("mutant:") + kind), keys))) << kind;
    EXPECT_EQ(status_of(*control, keys), Status::pass) << kind;
    std::erase(untried, kind);
  }
  for (const auto& [kind, line] : kLayerWitnesses) {
    const Case c = Case::parse(line);
    EXPECT_EQ(check_case(*open_implementation(std::string("mutant:") + kind), c).front().status, Status::fail)
        << kind;
    EXPECT_EQ(check_case(*control, c).front().status, Status::pass) << kind;
    std::erase(untried, kind);
  }
  EXPECT_THAT(untried, Each(StartsWith("cuda-")));
}

TEST(Selftest, FuzzCatchesASliceOfTheKinds) {
  SelftestPlan plan = quick_plan("gated_oja_rule");
  plan.kinds = {
      "dead-row-exp",        "overread",       "overwrite",    "sign-as-mask",   "factored-decay-range",
      "narrow-intermediate", "empty-sequence", "head-mapping", "index-overflow", "split-reduction"};
  const Report report = run_selftest(plan);
  EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal(report, false);
  EXPECT_THAT(report.headline, HasSubstr("fuzz caught 10 of 10 kinds"));
}

TEST(Selftest, FuzzSoonCatchesCancellationInAHeadsGate) {
  SelftestPlan plan = quick_plan("gated_delta_rule");
  plan.kinds = {"sum-cancellation"};
  plan.first_seed = 2;
  plan.cases = 100;
  const Report report = run_selftest(plan);
  EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal(report, false);
}

TEST(Selftest, TriesAFaultBehindEachFrontInWhichItCanShow) {
  SelftestPlan plan = quick_plan("gated_delta_rule");
  plan.kinds = {"overwrite"};
  plan.first_seed = 2;
  plan.bare = false;
  plan.fronts = true;
  const Report report = run_selftest(plan);
  EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal(report, false);
  EXPECT_THAT(report.headline, HasSubstr("fuzz 3 more of the 3 faults"));

  plan.kinds = {"grid-limit"};
  plan.cases = 1;
  EXPECT_EQ(run_selftest(plan).verdict(), Verdict::fail);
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
  const auto fp32 = open_implementation(installed_library("libfla_verify_controls.so"));
  EXPECT_EQ(report.cases.size(), fp32->info().variants.size() + 2);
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
