// Kernels that take little: they are judged as strictly as any, and their verdicts say how far they reach.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "fuzz/campaign/merge.h"
#include "fuzz/run.h"
#include "reference/tensor/error.h"
#include "verify/check/models.h"
#include "verify/check/suite/suite.h"
#include "verify/findings/summary.h"
#include "verify/report/formats.h"
#include "verify/report/terminal.h"
#include "verify/testing/fake.h"

namespace fla_verify {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using Outcome = Run::Outcome;
using Tamper = std::function<void(const Call&, const RunSettings&, Run&)>;

const Operator& op() { return find_operator("simple_gla"); }

struct Habits {
  std::string takes = "K=16 V=16";  // it declines the rest, without saying why
  std::vector<std::string> declares;
  Run refusal{.outcome = Outcome::unsupported, .message = "no"};
  Tamper tamper;
  std::vector<std::string> variants = {"only"};
};

class Narrow : public testing::FakeImplementation {
 public:
  explicit Narrow(const Habits& habits) : takes_(op(), {habits.takes}), refusal_(habits.refusal) {
    tamper = habits.tamper;
    for (const std::string& name : habits.variants)
      info_.variants.push_back({op().name, name, habits.declares});
  }

  const ImplementationInfo& info() override { return info_; }
  Run run(const Call& call, const RunSettings& settings) override {
    return takes_.broken_by(traits_of(call, settings.layout)) ? refusal_
                                                              : FakeImplementation::run(call, settings);
  }

 private:
  Limits takes_;
  Run refusal_;
  ImplementationInfo info_{"narrow", "CPU"};
};

class NarrowKernel : public ::testing::Test {
 protected:
  NarrowKernel() {
    plan.jobs = 1;
    plan.check.gradients = false;
    plan.check.laws.emplace();
    plan.check.limits = {"copies=1"};
    plan.triage.shrink = false;
  }

  Opener open() {
    return [this](int, int) { return std::make_shared<Narrow>(kernel); };
  }
  Report check(const std::vector<std::string>& keys = {}) {
    std::vector<Case> cases;
    cases.reserve(keys.size());
    for (const std::string& line : keys) cases.push_back(Case::parse("simple_gla " + line));
    return run_check(open(), plan, cases);
  }
  Report fuzz(int64_t cases) {
    plan.cases = cases;
    return run_fuzz(open(), plan);
  }

  static void expect_unverified(const Report& report, const std::string& reason) {
    EXPECT_EQ(report.exit_code(), 3);
    EXPECT_THAT(conclusion(report), HasSubstr(reason));
  }
  static int64_t count(const Report& report, Status status) {
    return std::ranges::count(report.cases, status, &CaseReport::status);
  }

  Habits kernel;
  FuzzPlan plan;
};

void wrong_when_grouped(const Call& call, const RunSettings& /*settings*/, Run& run) {
  if (call.size("H") > 1 && call.group_size() > 1) testing::spoil_token(run.results["o"], 0, 1e3);
}

TEST_F(NarrowKernel, AFaultInGroupedHeadsShowsBehindEveryKindOfLimit) {
  kernel.tamper = wrong_when_grouped;
  plan.stop_at_first = true;
  plan.check.limits = {"T<=64 copies=1"};
  for (const char* takes :
       {"dtype=bf16 K=16 V=16", "dtype=fp32 K=V K<=32", "T%64=0 K=32 V=16,32 with=cu_seqlens"}) {
    kernel.takes = takes;
    kernel.declares = {};
    EXPECT_EQ(check().verdict(), Verdict::fail) << takes;
    EXPECT_EQ(fuzz(8).verdict(), Verdict::fail) << takes;
    kernel.declares = {takes};
    EXPECT_EQ(check().verdict(), Verdict::fail) << takes;
  }
}

TEST_F(NarrowKernel, OneTypeAndOneSizeGetThirtyCasesAndAScopeInEveryFormat) {
  kernel.takes = "dtype=fp16 K=16 V=16 without=cu_seqlens";
  kernel.declares = {"dtype=fp16"};
  const Report report = check();
  EXPECT_EQ(report.verdict(), Verdict::pass);
  EXPECT_GE(count(report, Status::pass), 30);
  const auto states_scope = AllOf(HasSubstr("fp16; K = V = 16; T up to 600"), HasSubstr("Never judged"),
                                  HasSubstr("packed sequences"), HasSubstr("bf16, fp32"));
  const std::string terminal = to_terminal(report);
  EXPECT_THAT(terminal.substr(terminal.rfind("\nPASS")), states_scope);
  for (const auto render : {to_json, to_html, to_junit, to_markdown})
    EXPECT_THAT(render(report), states_scope);
  EXPECT_EQ(conclusion(parse_report(to_json(report))), conclusion(report));
}

TEST_F(NarrowKernel, IsNeverCalledOutsideWhatItDeclares) {
  kernel.takes = "T%16=0 K=8 V=8 B=1 without=cu_seqlens,initial_state";
  kernel.declares = {kernel.takes};
  kernel.refusal.outcome = Outcome::crash;
  plan.check.laws.reset();
  plan.check.limits = {"T<=16 HV<=2 copies=1"};
  EXPECT_EQ(check().verdict(), Verdict::pass);
  EXPECT_EQ(count(fuzz(8), Status::skipped), 0);
}

TEST_F(NarrowKernel, FuzzSpendsEveryCaseInsideLimitsThatItLearnsWhateverTheWorkers) {
  kernel.takes = "dtype=fp16 K=16 V=16 without=A_log";
  const Report alone = fuzz(16);
  EXPECT_EQ(alone.verdict(), Verdict::pass);
  EXPECT_EQ(count(alone, Status::skipped), 0);
  plan.jobs = 2;
  const Report shared = fuzz(16);
  for (size_t i = 0; i < alone.cases.size(); ++i) EXPECT_EQ(shared.cases.at(i).name, alone.cases[i].name);
}

TEST_F(NarrowKernel, ToDeclineMostOfTheOperatorNeedsADeclaration) {
  for (const std::string limit : {"T<=1", "T<=16", "without=g", "H=1"}) {
    kernel.takes = limit;
    kernel.declares = {"K=4 V=4 T<=65 HV<=2 N<=2"};
    expect_unverified(check(), "limits=[\"" + limit);
    kernel.declares.push_back(limit);
    EXPECT_EQ(check().verdict(), Verdict::pass) << limit;
  }
}

TEST_F(NarrowKernel, NotImplementedIsNoLimitUntilItIsDeclared) {
  kernel.takes = "dtype=bf16,fp16";
  kernel.declares = {"K=8 V=8 T<=2"};
  kernel.refusal.unimplemented = true;
  expect_unverified(check(), "dtype!=fp32");
}

TEST_F(NarrowKernel, GradientsThatWereAskedForMustBeJudged) {
  kernel.takes = "without=gradients";
  kernel.declares = {"K=8 V=8 T<=2"};
  plan.check.gradients = true;
  expect_unverified(check(), "--forward-only");
  expect_unverified(check({"T=2 K=8 V=8"}), "--forward-only");
  kernel.refusal.declared = true;
  EXPECT_THAT(conclusion(check()), AllOf(HasSubstr("passed"), HasSubstr("forward only")));
}

TEST_F(NarrowKernel, GradientsOfOneTokenOrOfTheStateAloneAreNotEnough) {
  kernel.takes = "K=4";
  kernel.declares = {"K=4 V=4 T<=65 HV<=2 N=1"};
  plan.check.gradients = true;
  for (const bool by_length : {true, false}) {
    kernel.tamper = [by_length](const Call& call, auto&, auto& run) {
      if (call.backward() && (by_length ? call.size("T") > 1 : call.holds("do")))
        run = {.outcome = Outcome::unsupported};
      if (call.tensor("q").dtype() == DType::fp64) run = {.outcome = Outcome::error};
    };
    expect_unverified(check(), "--forward-only");
  }
}

TEST_F(NarrowKernel, ABackwardForOneSizeGetsItsOwnCases) {
  kernel.declares = {"K=16,32 V=16 T<=2"};
  kernel.takes = "V=16";
  kernel.tamper = [](const Call& call, auto&, auto& run) {
    if (call.backward() && call.size("K") != 16) run = {.outcome = Outcome::unsupported};
    if (run.results.contains("dq") && call.size("H") > 1 && call.group_size() == 3)
      testing::spoil_token(run.results["dq"], 0, 1e3);
  };
  plan.check.gradients = true;
  EXPECT_EQ(check().verdict(), Verdict::fail);
}

TEST_F(NarrowKernel, AResultThatIsNeverReturnedOrNotRecognisedIsNoPass) {
  const std::vector<std::string> one{"T=2 K=16 V=16"};
  const auto without_state = [](auto list) {
    return [list](auto&, auto&, auto& run) {
      run.results.erase("final_state");
      run.*list = {"final_state"};
    };
  };
  kernel.tamper = without_state(&fla_verify::Run::missing);
  expect_unverified(check(one), "omit=final_state");
  kernel.tamper = without_state(&fla_verify::Run::omitted);
  EXPECT_THAT(conclusion(check(one)),
              AllOf(HasSubstr("passed"), HasSubstr("final_state (the kernel does not")));
  kernel.tamper = [](auto&, auto&, auto& run) { run.unused_results = "member 2"; };
  expect_unverified(check(one), "member 2");
}

TEST_F(NarrowKernel, ACallThatTheVerifierCouldNotMakeIsNoPass) {
  kernel.tamper = [](const Call& call, const RunSettings& settings, auto& run) {
    if (settings.layout == Layout::far && call.size("T") == 3)
      run = {.outcome = Outcome::not_run, .message = "no memory"};
  };
  plan.check.laws = {"far_equals_near"};
  expect_unverified(check({"T=2 K=16 V=16", "T=3 K=16 V=16"}), "no memory");
}

TEST_F(NarrowKernel, AGivenCaseRunsAsItIsWrittenOrIsNoPass) {
  expect_unverified(check({"T=2 K=16 V=16", "T=2 K=8 V=16"}), "K=8 V=16' was skipped");
  plan.space.fixed = {{"T", "1"}};
  EXPECT_THROW(check({"T=200 K=16 V=16"}), InputError);
}

TEST_F(NarrowKernel, TooShortAFuzzRunIsNoPassButItsShardsAre) {
  expect_unverified(fuzz(3), "too few cases ran (3)");
  plan.shards = 2;
  std::vector<NamedReport> parts;
  for (plan.shard = 0; plan.shard < 2; ++plan.shard) {
    parts.push_back({"shard", parse_report(to_json(fuzz(9)))});
    EXPECT_EQ(parts.back().report.verdict(), Verdict::pass);
  }
  EXPECT_THAT(conclusion(merge_reports(parts)), HasSubstr("9 cases passed. Judged simple_gla"));
  plan.shard = 0;
  plan.shards = 1;
  expect_unverified(merge_reports({{"short", fuzz(3)}}), "too few cases");
}

TEST_F(NarrowKernel, ACaseCountsOnceHoweverManyVariantsRunIt) {
  kernel.variants = {"a", "b", "c"};
  EXPECT_EQ(verdict_reason(check({"T=1 K=16 V=16", "T=2 K=16 V=16"})), "2 cases passed");
}

TEST_F(NarrowKernel, EachVariantGetsItsOwnCasesOrIsNamed) {
  kernel.variants = {"general", "fast", "idle"};
  kernel.takes = "T<=2";
  kernel.declares = {"T=1 K=4 V=4 HV<=4 dtype=bf16,fp16"};
  kernel.tamper = [](const Call& call, const RunSettings& settings, auto& run) {
    if (settings.variant == "fast") wrong_when_grouped(call, settings, run);
    if (settings.variant == "idle" || (settings.variant == "fast" && call.tensor("q").dtype() != DType::fp16))
      run = {.outcome = Outcome::unsupported};
  };
  EXPECT_THAT(conclusion(check()), AllOf(HasSubstr("failed"), HasSubstr("the variant idle")));
}

TEST(Suite, HasWideHeadsInEachTypeWhereTheSizesMustBeEqual) {
  const std::vector<Case> cases = suite(op(), {}, Limits(op(), {"K=V"}));
  for (const char* type : {"bf16", "fp16", "fp32"}) {
    EXPECT_TRUE(std::ranges::any_of(cases, [&](const Case& c) {
      return c.text("dtype") == type && c.size("V") >= 128;
    })) << type;
  }
}

TEST_F(NarrowKernel, AnErrorThatMayBeALimitComesWithItsFlag) {
  kernel.takes = "without=cu_seqlens";
  kernel.refusal.outcome = Outcome::error;
  EXPECT_THAT(check({"lengths=2,3 K=8 V=8"}).cases.at(0).fix, HasSubstr("--limit without=cu_seqlens"));
  kernel.takes = "K<1";
  EXPECT_THAT(check({"lengths=2,3 K=8 V=8"}).cases.at(0).fix, Not(HasSubstr("--limit")));
}

TEST_F(NarrowKernel, ALimitThatNoOperatorHasIsAnError) {
  plan.check.limits = {"without=beta"};
  EXPECT_THROW(check(), InputError);
}

TEST(Model, GivesTheConvolutionAndTheNormItsChannels) {
  const auto first_case = [](const char* op) {
    RunPlan plan{.operators = {&find_operator(op)}};
    use_model("kimi-linear/8", plan);
    const Case c = suite(*plan.operators.at(0), plan.space).at(0);
    return c.text("D") + " " + c.text("activation");
  };
  EXPECT_EQ(first_case("causal_conv1d"), "1536 silu");
  EXPECT_EQ(first_case("gated_rms_norm"), "128 sigmoid");
}

TEST(Model, LeavesTheSuiteItsWeakGates) {
  RunPlan plan;
  use_model("qwen3.5-0.8b/8", plan);
  const std::vector<Case> cases = suite(*plan.operators.at(0), plan.space);
  for (const char* gate : {"qwen", "weak"}) {
    EXPECT_TRUE(std::ranges::any_of(
        cases, [&](const Case& c) { return c.text("gate") == gate && c.size("T") > 64; }));
  }
}

}  // namespace
}  // namespace fla_verify
