#include "verify/check/large.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "reference/core/serving.h"
#include "verify/cases/serving.h"
#include "verify/check/run.h"
#include "verify/testing/planted.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;
using testing::PlantedKernel;
using ::testing::StartsWith;

// With so little time, each series has only its first case.
Report check_planted(const PlantedKernel::Hook& hook, const std::vector<std::string>& limits = {}) {
  RunPlan plan{.operators = {&find_operator("simple_gla")}, .large = std::chrono::microseconds(1), .jobs = 1};
  plan.space.fixed = {{"K", "2"}, {"V", "2"}, {"dtype", "fp32"}, {"copies", "1"}, {"layout", "dense"}};
  plan.check = {.gradients = false, .laws = std::vector<std::string>(), .limits = limits};
  plan.stop_at_first = true;
  return run_check([&](int, int) { return PlantedKernel::open(hook); }, plan);
}

// Of a kernel that returns zeros once an axis of `o` is longer than `most`.
std::string needs_when_above(int axis, int64_t most) {
  const Report report = check_planted([=](const FlaCall& call) {
    testing::edit_tensor(call, "o",
                         [=](Tensor& o) { o = o.shape()[axis] > most ? Tensor(o.dtype(), o.shape()) : o; });
  });
  return report.cases.back().needs;
}

TEST(LargeCases, ShrinkingFindsTheThreshold) {
  EXPECT_THAT(needs_when_above(0, 7), StartsWith("B > 7;"));
  EXPECT_THAT(needs_when_above(1, 1025), StartsWith("T > 1025;"));
  EXPECT_THAT(needs_when_above(2, 24), StartsWith("HV > 24;"));
}

TEST(LargeCases, TheVerdictStatesWhatRanInsideTheLimits) {
  const Report report = check_planted([](const FlaCall&) {}, {"T<=1000", "HV<=64"});
  EXPECT_EQ(report.verdict(), Verdict::pass);
  EXPECT_THAT(report.scope.at("all"), HasSubstr("T up to 1,000; up to 64 heads"));
  EXPECT_THAT(report.notes, ::testing::Contains(HasSubstr("--large")));
}

TEST(LargeCases, ReachDraftsInALargeBatch) {
  const Report report = check_planted([](const FlaCall& call) {
    if (fla_tensor(&call, kAcceptedTokens) == nullptr || fla_tensor(&call, "o")->shape[0] <= 16) return;
    testing::edit_tensor(call, "o", [](Tensor& o) { o = Tensor(o.dtype(), o.shape()); });
  });
  EXPECT_THAT(report.cases.back().needs, HasSubstr("B > 16"));
}

TEST(LargeCases, HaveEachServingFeatureThatIsExploredAndNoOther) {
  const Operator& op = find_operator("gdn");
  const auto with_many_sequences = [&](const std::vector<std::string>& explored) {
    std::vector<std::string> features;
    for (const Series& series : large_series({.serving = explored}, {Limits()}, [&] { return Case(op); })) {
      if (series.steps.back().sequences > 128) append(features, serving_features(series.start));
    }
    return features;
  };
  EXPECT_THAT(with_many_sequences({}), ::testing::IsEmpty());
  EXPECT_THAT(with_many_sequences({kTokenStateIndices}), ::testing::ElementsAre(kTokenStateIndices));
  EXPECT_THAT(with_many_sequences(serving_features(op)),
              ::testing::IsSupersetOf({kAcceptedTokens, kTokenStateIndices, kParentTokens, kOutputTokenStates,
                                       kFinalStateIndices, kHasInitialState, kCheckpointOffsets}));
}

TEST(LargeCases, RunningOutOfMemoryIsNoFault) {
  const Report report = check_planted([](const FlaCall& call) {
    if (fla_tensor(&call, "o")->shape[1] > 1000) throw std::runtime_error("CUDA out of memory");
  });
  EXPECT_EQ(report.verdict(), Verdict::pass);
  EXPECT_THAT(report.scope.at("all"), HasSubstr("T up to 600;"));
}

TEST(LargeCases, ASeriesGrowsWhileItHasTime) {
  const SizeStep steps[] = {{1, 10}, {1, 20, /*sure=*/true}, {1, 40}};
  const Series series{Case::parse("simple_gla K=2 V=2"), steps};
  const auto count = [&](double each, double all) {
    Worker worker(PlantedKernel::open([](const FlaCall&) {}));
    return run_series(worker, series, {}, {}, {each, all, [] { return false; }, [] {}}).size();
  };
  EXPECT_EQ(count(0, 0), 1);
  EXPECT_EQ(count(0, 1000), 2);
  EXPECT_EQ(count(1000, 1000), 3);
}

}  // namespace
}  // namespace fla_verify
