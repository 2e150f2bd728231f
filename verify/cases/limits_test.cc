#include "verify/cases/limits.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "reference/tensor/error.h"
#include "verify/cases/space.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Case gdn(const std::string& keys) { return Case::parse("gdn " + keys); }
Limits limits(const std::string& text) { return {find_operator("gdn"), {text}}; }

struct Example {
  std::string limit, outside, nearest;
};

const Example kExamples[] = {{"K=64,128", "K=100 V=7", "K=128 V=7"},
                             {"K % 16 == 0, 8", "K=13", "K=16"},
                             {"K=V", "K=32 V=64 H=2 HV=6", "K=64 V=64 H=2 HV=6"},
                             {"K=V V<=32", "K=128 V=48", "K=32 V=32"},
                             {"T <= 1", "lengths=70,0,5", "lengths=1,0,1"},
                             {"T%64=0", "T=65 B=2", "T=128 B=2"},
                             {"HV=H", "H=2 HV=6", "H=2"},
                             {"HV=32", "H=2 HV=4", "H=16 HV=32"},
                             {"HV<=4", "H=2 HV=6", "H=2 HV=4"},
                             {"B=1", "B=3 T=5", "T=5"},
                             {"N<=2", "lengths=1,70,9", "lengths=70,9"},
                             {"dtype=bfloat16,fp16", "dtype=fp32", "dtype=fp16"},
                             {"layout!=far,padded", "layout=far", ""},
                             {"scale=default", "scale=0.3", ""},
                             {"allow_neg_eigval=true", "", "allow_neg_eigval=true beta_is_logit=true"},
                             {"without=cu_seqlens", "lengths=3,70", "T=70"},
                             {"with=cu_seqlens", "B=2 T=5", "lengths=5,5"},
                             {"without=padding", "lengths=3,4 T=9", "lengths=3,4"},
                             {"without=empty_sequences", "lengths=0,4", "lengths=1,4"},
                             {"with=padding,empty_sequences", "T=3", "lengths=3,0 T=4"},
                             {"without=g", "with=A_log,dt_bias", "without=g"},
                             {"with=A_log", "without=g", "with=A_log,dt_bias"}};

TEST(Limits, MoveACaseToTheNearestInside) {
  for (const auto& [limit, outside, nearest] : kExamples) {
    EXPECT_FALSE(limits(limit).admit(gdn(outside))) << limit;
    EXPECT_EQ(inside(gdn(outside), {}, limits(limit)).line(), gdn(nearest).line()) << limit;
  }
}

TEST(Limits, SayTheSameOfACallAsOfItsCase) {
  for (const auto& [limit, outside, nearest] : kExamples) {
    for (const Case& c : {gdn(outside), gdn(nearest)}) {
      const Traits call = traits_of(build_call(c), c.layout());
      EXPECT_EQ(limits(limit).broken_by(call) == nullptr, limits(limit).admit(c))
          << limit << ": " << c.line();
    }
  }
}

TEST(Limits, NeverMoveAPinnedKey) {
  EXPECT_EQ(inside(gdn("K=64 V=64"), {.fixed = {{"K", "8"}}}, limits("K=V")), gdn("K=8 V=8"));
  EXPECT_EQ(inside(gdn(""), {.fixed = {{"dtype", "fp16"}}}, limits("dtype=bf16")), gdn("dtype=fp16"));
  EXPECT_EQ(nearest_inside(gdn(""), limits("K<8 K>8")), std::nullopt);
}

TEST(Limits, NameWhatIsWrongWithThem) {
  const std::pair<std::string, std::string> mistakes[] = {{"k=64", "did you mean 'K'"},
                                                          {"K", "not complete"},
                                                          {"K=", "not complete"},
                                                          {"K=6.4", "whole number"},
                                                          {"K%0=0", "1 or more"},
                                                          {"K<1,2", "several bounds"},
                                                          {"K=W", "cannot be compared"},
                                                          {"dtype<fp32", "as a number"},
                                                          {"dtype=int8", "not a choice"},
                                                          {"without=cu_seqlen", "cu_seqlens"},
                                                          {"without=scale", "scale=default"},
                                                          {" ", "empty"}};
  for (const auto& mistake : mistakes)
    EXPECT_THAT([&] { limits(mistake.first); }, ThrowsMessage<InputError>(HasSubstr(mistake.second)))
        << mistake.first;
}

TEST(Limits, MayRuleOutTheBiasThatARawGateGets) {
  EXPECT_FALSE(inside(gdn("gate=weak"), {}, limits("with=A_log without=dt_bias")).present("dt_bias"));
}

TEST(Pins, MayNotContradictACaseAsItIsWritten) {
  const Space space{.fixed = {{"T", "1"}}, .usual = {{"gate", "qwen"}}};
  EXPECT_EQ(pinned_as_written(gdn("H=2"), space), gdn("H=2 T=1 gate=qwen"));
  EXPECT_EQ(pinned_as_written(gdn("T=1 gate=plain"), space), gdn("T=1"));
  for (const char* keys : {"T=200", "T=128", "lengths=1,1"})
    EXPECT_THROW(pinned_as_written(gdn(keys), space), InputError) << keys;
}

}  // namespace
}  // namespace fla_verify
