#include "fuzz/gtest.h"
#include "reference/core/evaluate.h"

using fla_verify::Call;
using fla_verify::passed;
using fla_verify::Tensors;
using fla_verify::verify;

const fla_verify::VerifySettings kSmall{.keys = "T=9 K=8 V=4", .cases = 8};

TEST(MyKernel, IsRight) { EXPECT_TRUE(passed(verify("gated_delta_rule", *fla_plugin_entry(), kSmall))); }

TEST(Verify, RunsANamedImplementationInAWorker) { EXPECT_TRUE(passed(verify("gla", "cpu", kSmall))); }

TEST(Verify, JudgesAFunction) {
  EXPECT_TRUE(passed(verify("gla", fla_verify::evaluate_oracle, kSmall)));

  const auto unscaled = [](const Call& call) { return evaluate_oracle(call.with_option("scale", "1")); };
  const testing::AssertionResult result = passed(verify("gla", unscaled, kSmall));
  EXPECT_FALSE(result);
  EXPECT_NE(std::string(result.message()).find("scale left out"), std::string::npos) << result.message();
}

TEST(Verify, NeverPassesAFunctionThatGivesNothing) {
  const auto silent = [](const Call&) { return Tensors(); };
  const auto refusing = [](const Call&) -> Tensors { throw fla_verify::Unsupported("not today"); };
  EXPECT_EQ(verify("gla", silent, kSmall).verdict(), fla_verify::Verdict::fail);
  EXPECT_EQ(verify("gla", refusing, kSmall).verdict(), fla_verify::Verdict::inconclusive);
}
