#include "verify/judge/sample/sample.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"
#include "verify/judge/sample/stretches.h"
#include "verify/judge/tolerance/group.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

Candidate honest(const Call& call) {
  Candidate candidate{
      evaluate_chunked(call, {.kind = Rounding::Kind::nearest, .precision = Precision::bf16})};
  for (auto& [name, tensor] : candidate.results) tensor = tensor.cast(call.find_field(name)->dtype);
  return candidate;
}

std::vector<TensorVerdict> by_sample(const Call& call, const Candidate& candidate) {
  std::promise<std::vector<Candidate>> answered;
  answered.set_value({candidate});
  return judge_by_sample(call, answered.get_future().share()).front();
}

TEST(Stretches, GiveTheResultsOfTheWholeCall) {
  for (const Operator* op : operators()) {
    if (!contains(op->outputs, "initial_state", &OutputSpec::resumes)) continue;
    Case c = Case(*op).set("B", 2).set("T", 260).set("dtype", "fp32");
    for (const AxisSpec& axis : op->sizes) c.set(axis.name, axis.choices.empty() ? 4 : axis.choices.front());
    const Call call = build_call(c);
    const Tensors exact = evaluate_oracle(call);
    Stretches stretches(call);
    ASSERT_EQ(stretches.count(), 4);
    for (int64_t index = 3; index >= 0; --index) {
      const Tensors own = stretches.evaluate(index);
      for (const auto& [name, wanted] : stretches.share_of(index, index, exact)) {
        double furthest = 0;
        for (int64_t i = 0; i < wanted.size(); ++i)
          furthest = std::max(furthest, std::abs(own.at(name).get(i) - wanted.get(i)));
        EXPECT_LT(furthest, 1e-9) << op->name << ": " << name;
      }
    }
  }
}

TEST(Sample, PassesHonestRounding) {
  for (const char* line : {"gated_delta_rule T=1100 H=2 K=16 V=16 with=A_log,dt_bias",
                           "simple_gla T=1100 H=1 K=16 V=16 gate=none without=initial_state",
                           "kda lengths=600,1,300 T=910 H=1 HV=2 K=16 V=16"}) {
    const Call call = build_call(Case::parse(line));
    for (const TensorVerdict& verdict : by_sample(call, honest(call)))
      EXPECT_EQ(verdict.status, Status::pass) << line << ": " << verdict.name;
  }
}

TEST(Sample, GivesTheSameRatiosIfItsJudgingWasBegunAhead) {
  const Call call = build_call(Case::parse("gated_delta_rule T=100 H=1 HV=2 K=8 V=8"));
  for (const Precision precision : {Precision::bf16, Precision::fp32}) {
    const Candidate candidates[] = {{honest(call).results, precision}};
    const auto direct = tolerance::judge_group(call, 0, candidates, 1).front();
    const auto begun = tolerance::begin_judging(call, 1)(candidates).front();
    for (size_t i = 0; i < direct.size(); ++i) EXPECT_EQ(begun[i].score.rows, direct[i].score.rows) << i;
    EXPECT_EQ(begun[0].status, precision == Precision::bf16 ? Status::pass : Status::fail);
  }
}

TEST(Sample, FindsAFaultOutsideTheFirstAndLastStretches) {
  const Call call = build_call(Case::parse("simple_gla B=3 T=400 H=2 K=16 V=16"));
  const Candidate right = honest(call);
  for (const char* name : {"o", "dk", "dg", "final_state", "dinitial_state"}) {
    Candidate wrong = right;
    Tensor& result = wrong.results[name] = right.results.at(name).clone();
    const int64_t first = result.size() / 2;  // of a row in the second sequence
    for (int64_t i = first; i < first + (result.rank() == 4 ? 16 : 1); ++i)
      result.set(i, 1.2 * result.get(i));

    const std::vector<TensorVerdict> verdicts = by_sample(call, wrong);
    for (const TensorVerdict& verdict : verdicts)
      EXPECT_EQ(verdict.status, verdict.name == name ? Status::fail : Status::pass) << name;
    EXPECT_EQ(find_in(verdicts, name, &TensorVerdict::name)->first.value_or(Location()).sequence, 1);
  }
}

TEST(Sample, FindsAWrongGradientOfAWeight) {
  const Call call = build_call(Case::parse("gated_delta_rule T=1100 H=1 K=16 V=16 with=A_log"));
  Candidate wrong = honest(call);
  Tensor& gradient = wrong.results.at("dA_log");
  gradient.set(0, 2 * gradient.get(0));
  const std::vector<TensorVerdict> verdicts = by_sample(call, wrong);
  EXPECT_EQ(find_in(verdicts, "dA_log", &TensorVerdict::name)->status, Status::fail);
}

}  // namespace
}  // namespace fla_verify
