#include "verify/bench/sample.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"
#include "verify/findings/report.h"

namespace fla_verify {
namespace {

using ::testing::ElementsAre;

std::vector<TensorVerdict> verdicts_on(const Call& call, const Sample& sample, const Tensors& results) {
  const Candidate candidate{results, Precision::fp32};
  return Excerpt(call, sample, {&candidate, 1}).judge().front();
}

TEST(Sample, OfRightResultsPassesForEveryOperator) {
  for (const Operator* op : operators()) {
    const Call call =
        silenced_after(build_call(Case::parse(op->name + " B=3 T=21 dtype=fp32").set("H", 3)), 9);
    const auto verdicts = verdicts_on(call, {.groups = {call.groups() - 1}, .batches = {1}, .tokens = 9},
                                      evaluate_oracle(call));
    EXPECT_EQ(combined_status(verdicts), Status::pass) << op->name;
  }
}

TEST(Sample, OfPackedAttentionHasTheStartOfEachSequence) {
  const Call call = silenced_after(build_call(Case::parse("based lengths=12,0,4,30 H=2 V=4 dtype=fp32")), 9);
  const Sample sample{.groups = {1}, .batches = {0}, .tokens = 9};
  Tensors results = evaluate_oracle(call);
  EXPECT_EQ(sample.describe(call), "1 of 2 head groups, 22 of 46 tokens");
  EXPECT_EQ(combined_status(verdicts_on(call, sample, results)), Status::pass);

  const int64_t sequence = 3, token = 8;
  results.at("o").set(((16 + token) * 2 + 1) * 4, 100);
  const Location first = verdicts_on(call, sample, results).front().first.value();
  EXPECT_EQ(std::tie(first.sequence, first.token), std::tie(sequence, token));

  Sample widened = sample;
  results.at("o").set((16 + token + 1) * 2 * 4, NAN);
  widened.include_non_finite(call, results);
  EXPECT_EQ(widened.describe(call), "all");
}

TEST(Sample, LocatesAnErrorInTheWholeCall) {
  const Call call = build_call(Case::parse("gated_delta_rule B=4 T=5 H=3 HV=6 K=4 V=4 dtype=fp32"), false);
  Tensors results = evaluate_oracle(call);
  const int64_t sequence = 2, token = 3, head = 3;
  results.at("o").set(((sequence * 5 + token) * 6 + head) * 4, NAN);

  Sample sample{.groups = {0}, .batches = {0, 3}, .tokens = 5};
  sample.include_non_finite(call, results);
  EXPECT_THAT(sample.groups, ElementsAre(0, 1));
  EXPECT_EQ(sample.describe(call), "2 of 3 head groups, 3 of 4 batch entries");
  const Location first = verdicts_on(call, sample, results).front().first.value();
  EXPECT_EQ(std::tie(first.sequence, first.head, first.token), std::tie(sequence, head, token));
}

}  // namespace
}  // namespace fla_verify
