#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "verify/explain/where.h"
#include "verify/judge/tolerance/testing/trial.h"

namespace fla_verify::tolerance {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The channel of a one-head result that holds its largest value.
int64_t largest_channel(const Tensor& tensor) {
  const std::vector<double> values = tensor.values();
  const auto largest = std::ranges::max_element(values, {}, [](double x) { return std::abs(x); });
  return (largest - values.begin()) % tensor.shape().back();
}

TEST(Channels, OneThatIsAFewPercentOffFailsAndIsNamed) {
  const std::vector<std::string> names = {"o", "final_state", "dq", "dk", "dv", "dg", "dinitial_state"};
  Trial trial("kda T=70 H=2 K=128 V=128");
  const Candidate honest = trial.answer;
  std::vector<Candidate> spoilt;  // judged together, they share the noisy runs
  for (const std::string& name : names) {
    const bool state = name.ends_with("state");
    trial.answer = honest;
    trial.answer.results[name] = honest.results.at(name).clone();
    trial.scale(name, 1.04, state ? 128 * 128 + 77 : 128 + 77, -1, state ? 128 : 256);
    spoilt.push_back(trial.answer);
  }
  auto next = names.begin();
  for (const std::vector<TensorVerdict>& verdicts : judge(trial.call, spoilt)) {
    const std::string& name = *next++;
    const TensorVerdict& verdict = *std::ranges::find(verdicts, name, &TensorVerdict::name);
    ASSERT_EQ(verdict.status, Status::fail) << name;
    EXPECT_EQ(verdict.test, "channel") << name;
    EXPECT_EQ(verdict.worst->channel, 77) << name;
    EXPECT_THAT(verdict.failing_heads, ElementsAre(1)) << name;
    EXPECT_THAT(describe_where(trial.call, verdicts), HasSubstr("head 1, channel 77")) << name;
  }
}

TEST(Channels, AWrongTileIsNamedByItsRange) {
  Trial trial("gated_delta_rule T=70 K=16 V=48");
  for (int64_t channel = 32; channel < 48; ++channel) trial.scale("o", 0, channel, -1, 48);
  EXPECT_THAT(describe_where(trial.call, judge(trial.call, trial.answer)), HasSubstr("channels 32–47"));
}

TEST(Channels, AWrongRowNamesNone) {
  Trial trial("gated_delta_rule lengths=40,30 K=16 V=48");
  trial.scale("o", 0, 50 * 48, 48);
  const TensorVerdict o = trial.verdict("o");
  EXPECT_EQ(std::tuple(o.test, o.first->sequence, o.first->channel), std::tuple("row", 1, -1));
}

TEST(Channels, AnOutlierHidesNoFaultInTheOthersOfOneRow) {
  for (const char* op : {"gated_delta_rule", "gla", "based", "path_attn"}) {
    Trial trial(std::string(op) + " T=200 K=16 V=32 values=outliers");
    ASSERT_EQ(trial.status(), Status::pass) << op;
    const int64_t outlier = largest_channel(trial.forward_only().answer.results.at("o"));
    for (int64_t channel = 0; channel < 32; ++channel) {
      if (channel != outlier) trial.scale("o", 1.2, 150 * 32 + channel, 1);
    }
    const TensorVerdict o = trial.verdict("o");
    ASSERT_EQ(o.status, Status::fail) << op;
    EXPECT_EQ(std::pair(o.first->token, o.failing_rows), std::pair(int64_t{150}, int64_t{1})) << op;
  }
}

// The features of a small channel underflow fp16 unless q and k are first brought to one size.
TEST(Channels, OpposedScalesCostBasedNothingInFp16) {
  const Trial trial("based T=200 V=16 dtype=fp16 values=opposed");
  const TensorVerdict o = trial.verdict("o");
  EXPECT_EQ(o.status, Status::pass);
  EXPECT_LT(o.relative_error, 1e-3);
}

}  // namespace
}  // namespace fla_verify::tolerance
