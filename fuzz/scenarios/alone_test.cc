#include "fuzz/scenarios/alone.h"

#include <gtest/gtest.h>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"

namespace fla_verify::scenarios {
namespace {

TEST(Alone, KnowsTheStateOfTheAcceptedPathFromAnyOther) {
  const Call call = build_call(Case::parse(
      "gdn T=6 K=8 V=8 gate=weak with=parent_tokens without=initial_state output_token_states=true"));
  const Tensor states = evaluate_oracle(call).at("token_states").reshaped({6, 1, 8, 8}).cast(DType::bf16);
  Alone alone;
  alone.advance(call, call.sequences()[0], 4, Precision::bf16);
  for (int64_t token = 0; token < 6; ++token)
    EXPECT_EQ(alone.ratio(states.slice(0, token, token + 1)) <= 1, token == 4) << token;
}

}  // namespace
}  // namespace fla_verify::scenarios
