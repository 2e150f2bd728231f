#include "fuzz/generators/stream.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <future>

#include "reference/core/serving.h"
#include "verify/cases/edits.h"
#include "verify/check/suite/coverage.h"

namespace fla_verify {
namespace {

constexpr int64_t kBatches = 42;

std::vector<Case> fresh_cases(const Operator& op, const Space& space = {}) {
  CaseStream stream(op, space, 3);
  std::vector<Case> cases;
  for (int64_t batch = 0; batch < kBatches; ++batch)
    std::ranges::copy(stream.fresh_cases(batch), std::back_inserter(cases));
  return cases;
}

// The shares are of all cases, so they hold whatever the steered ones turn out to be.
TEST(CaseStream, KeepsItsSharesOfLongAndWideCases) {
  for (const Operator* op : operators()) {
    const std::vector<Case> cases = fresh_cases(*op);
    const auto share = [&](auto test) {
      return std::ranges::count_if(cases, test) / double{kBatches * kBatchCases};
    };
    EXPECT_GE(share([](const Case& c) { return longest_length(c) > 64; }), 0.5) << op->name;
    EXPECT_GE(share([](const Case& c) { return longest_length(c) > 512; }), 0.05) << op->name;
    const auto widest = [&](const Case& c) {
      return std::ranges::any_of(
          op->sizes, [&](const AxisSpec& a) { return a.option.empty() && c.size(a.name) == a.largest; });
    };
    EXPECT_GE(share(widest), 0.05) << op->name;
    EXPECT_GT(share([](const Case& c) { return c.size("copies") * c.size("H") > 65535; }), 0) << op->name;
    for (const Case& c : cases) EXPECT_EQ(Case::parse(c.line()), c);
  }
}

TEST(CaseStream, ABatchDoesNotDependOnThoseAskedForBefore) {
  const Operator& op = find_operator("kda");
  EXPECT_EQ(CaseStream(op, {}, 3).fresh_cases(30).back(), fresh_cases(op)[31 * kFreshCases - 1]);
  EXPECT_NE(CaseStream(op, {}, 4).fresh_cases(0), CaseStream(op, {}, 3).fresh_cases(0));
}

TEST(CaseStream, SteersFromManyThreadsAtOnce) {
  const CaseStream stream(find_operator("kda"), {}, 3);
  const auto lines = [&] {
    std::string all;
    for (int64_t index = 0; index < 300; ++index)
      all += stream.steered_case(Case::parse("kda"), index).line();
    return all;
  };
  std::future<std::string> first = std::async(std::launch::async, lines),
                           second = std::async(std::launch::async, lines);
  const std::string here = lines();
  EXPECT_EQ(first.get(), here);
  EXPECT_EQ(second.get(), here);
}

TEST(CaseStream, ReachesEveryFeature) {
  const Operator& op = find_operator("gated_oja_rule");
  CoverageMap map(op, true);
  for (const Case& c : fresh_cases(op, {.extreme = true})) map.add(c);
  const Coverage coverage = map.summary();
  for (const auto& [feature, count] : coverage.features) EXPECT_GT(count, 0) << feature;
  EXPECT_LE(coverage.pairs_seen, coverage.pairs_possible);
}

TEST(CaseStream, SoonMeetsTheServingObligationsOfAKernelThatTakesThem) {
  const Operator& op = find_operator("gated_delta_rule");
  for (const uint64_t seed : {1, 2}) {
    CaseStream stream(op, {.serving = serving_features(op)}, seed);
    std::vector<Traits> drawn;
    for (int64_t batch = 0; batch < 12; ++batch) {
      for (const Case& c : stream.fresh_cases(batch)) drawn.push_back(traits_of(c, true));
    }
    for (const Obligation& obligation : obligations(op, false)) {
      const auto meets = [&](const Traits& traits) { return obligation.is_met_by(traits); };
      EXPECT_TRUE(!obligation.serving || std::ranges::any_of(drawn, meets)) << obligation.what;
    }
  }
}

TEST(CaseStream, HonoursFixedKeysAndLeavesOutExtremes) {
  for (const Case& c :
       fresh_cases(find_operator("kda"), {.fixed = {{"HV", "6"}, {"T", "5"}, {"dtype", "fp16"}}})) {
    EXPECT_EQ(c.size("HV"), 6) << c.line();
    EXPECT_EQ(c.size("T"), 5) << c.line();
    EXPECT_EQ(c.text("dtype"), "fp16") << c.line();
    EXPECT_NE(c.text("gate"), "huge") << c.line();
  }
}

}  // namespace
}  // namespace fla_verify
