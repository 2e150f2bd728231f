#include "verify/cases/case.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;

std::string refusal(std::string_view line) {
  try {
    Case::parse(line);
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(CaseLine, PrintsInOneStandardForm) {
  EXPECT_EQ(Case::parse("gated_oja_rule seed=7 gate=steep V=48 HV=4 H=2 T=65 dtype=bfloat16").line(),
            "gated_oja_rule T=65 H=2 HV=4 K=64 V=48 gate=steep seed=7");
  EXPECT_EQ(Case::parse("based lengths=1,0,70 T=71 HQ=3 H=1 use_norm=False").line(),
            "based lengths=1,0,70 H=1 HQ=3 K=16 V=64 use_norm=false");
}

TEST(CaseLine, ReadsAsPeopleTypeIt) {
  const Case clean = Case::parse("kda lengths=3,5 H=2");
  EXPECT_EQ(Case::parse("\xEF\xBB\xBF  kda\tlengths = 3, 5\xC2\xA0H=2  # why\r\n"), clean);
}

TEST(CaseLine, RefusesWithCauseAndFix) {
  EXPECT_THAT(refusal(""), HasSubstr("no operator is named"));
  EXPECT_THAT(refusal("basedd T=1"), HasSubstr("did you mean 'based'?"));
  EXPECT_THAT(refusal("based dtyp=fp16"), HasSubstr("did you mean 'dtype'?"));
  EXPECT_THAT(refusal("based T"), HasSubstr("'T' is not KEY=VALUE"));
  EXPECT_THAT(refusal("based T=1 T=2"), HasSubstr("T is given twice"));
  EXPECT_THAT(refusal("based T=-1"), HasSubstr("whole numbers from 0"));
  EXPECT_THAT(refusal("based H=2 HQ=3"), HasSubstr("no multiple of H = 2"));
  EXPECT_THAT(refusal("based B=2 lengths=1,2"), HasSubstr("leave out B or lengths"));
  EXPECT_THAT(refusal("based T=2 lengths=1,2"), HasSubstr("add up to 3"));
  EXPECT_THAT(refusal("based cu_seqlens=0,3"), HasSubstr("give the lengths"));
  EXPECT_THAT(refusal("kda gate=stepe"), HasSubstr("steep"));
  EXPECT_THAT(refusal("kda lower_bound=-5"), HasSubstr("lower_bound needs A_log"));
}

TEST(CaseLine, RefusesWhatIsPastTheSizeLimit) {
  EXPECT_THAT(refusal("kda B=16777216 T=16777216 H=16777216 K=4096 V=4096"), HasSubstr("a case may have"));
  EXPECT_THAT(refusal("kda T=99999999999999999999999"), HasSubstr("whole numbers"));
}

}  // namespace
}  // namespace fla_verify
