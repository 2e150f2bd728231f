#include "verify/check/checker/configurations.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/check/run.h"
#include "verify/testing/fake.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Names = std::vector<std::string>;

// Two kernels with three configurations each. Left to itself, each takes its last.
class Autotuned : public testing::FakeImplementation {
 public:
  explicit Autotuned(const Names& wrong, bool crashes) {
    tuned_.autotunes = true;
    tamper = [=](const Call&, const RunSettings& settings, Run& run) {
      for (const std::string kernel : {"a: ", "b: "}) {
        const Names all{kernel + "0", kernel + "1", kernel + "2"};
        std::string taken = settings.autotune.empty() ? all.back() : all.front();
        if (contains(all, settings.autotune)) taken = settings.autotune;
        run.configurations.push_back(taken);
        append(run.other_configurations,
               filtered(all, [&](const std::string& name) { return name != taken; }));
        if (!contains(wrong, taken)) continue;
        testing::spoil_token(run.results["o"], 0);
        if (crashes) run.outcome = Run::Outcome::crash;
      }
    };
  }

  const ImplementationInfo& info() override { return tuned_; }

 private:
  ImplementationInfo tuned_ = FakeImplementation::info();
};

Report check(const Names& wrong, const std::string& autotune, bool crashes = false,
             const std::vector<Entry>& known = {}) {
  const RunPlan plan{
      .check = {.gradients = false, .laws = Names(), .autotune = autotune}, .jobs = 1, .known = known};
  return run_check([&](int, int) { return std::make_shared<Autotuned>(wrong, crashes); }, plan,
                   {Case::parse("simple_gla T=2 K=2 V=2")});
}

Names blamed(const Report& report) {
  return mapped(
      filtered(report.cases, [](const CaseReport& c) { return is_failure(c.status) && !c.duplicate; }),
      &CaseReport::configuration);
}

TEST(Configurations, EachWrongOneIsAFaultOfItsOwn) {
  EXPECT_EQ(check({"a: 1", "b: 1"}, "").verdict(), Verdict::pass);
  const Report report = check({"a: 1", "b: 1"}, kEach);
  EXPECT_THAT(blamed(report), ElementsAre("a: 1", "b: 1"));
  EXPECT_THAT(report.cases.back().replay, HasSubstr("--autotune 'b: 1'"));
}

TEST(Configurations, AFailureNamesItsOwnWithoutTheFlag) {
  EXPECT_THAT(blamed(check({"b: 2"}, "")), ElementsAre("b: 2"));
  EXPECT_THAT(blamed(check({"b: 2"}, "", /*crashes=*/true)), ElementsAre("b: 2"));
  EXPECT_THAT(blamed(check({"b: 0"}, kEach)), ElementsAre("b: 0"));
}

TEST(Configurations, AFaultOfAllIsBlamedOnNone) {
  EXPECT_THAT(blamed(check({"a: 0", "a: 1", "a: 2"}, kEach)), ElementsAre(kFirst));
}

TEST(Configurations, ANameThatNeverRanIsNoPass) {
  EXPECT_EQ(check({}, "a: 1").verdict(), Verdict::pass);
  EXPECT_EQ(check({}, "a: 7").verdict(), Verdict::inconclusive);
}

TEST(Configurations, AKnownFailureIsSoughtInEach) {
  const std::vector<Entry> known{{{Case::parse("simple_gla T=1 K=2 V=2")}, "known.txt:1", Symptom{{"o"}}}};
  EXPECT_EQ(check({"a: 1"}, "a: 1", false, known).verdict(), Verdict::inconclusive);  // nothing passes
  EXPECT_TRUE(check({"a: 1"}, "", false, known).cases.front().known);
}

}  // namespace
}  // namespace fla_verify
