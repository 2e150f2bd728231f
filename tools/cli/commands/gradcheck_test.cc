#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

using ::testing::HasSubstr;

TEST(GradcheckCommand, PassesTheCpuImplementationAndPrintsItsTable) {
  const Finished run = run_program({"gradcheck", "--impl", "cpu", "--case", "gated_oja_rule T=20 K=8 V=4"});
  EXPECT_EQ(run.code, 0) << run.out << run.err;
  EXPECT_THAT(run.out, HasSubstr("Gradients of gated_oja_rule"));
  EXPECT_THAT(run.out, HasSubstr("dinitial_state"));
}

TEST(GradcheckCommand, AFailureComesWithALineThatReplaysIt) {
  const Finished run =
      run_program({"gradcheck", "--impl", "cpu", "--precision", "fp32", "--case", "based T=20 K=4 V=4"});
  ASSERT_EQ(run.code, 1) << run.out << run.err;
  EXPECT_THAT(run.out, HasSubstr("its limit"));
  const std::size_t begin = run.out.find("fla-verify gradcheck --impl");
  ASSERT_NE(begin, std::string::npos) << run.out;
  EXPECT_EQ(run_shell(run.out.substr(begin, run.out.find('\n', begin) - begin)).code, 1);
}

TEST(GradcheckCommand, RefusesAnOperatorWithoutABackward) {
  const Finished run = run_program({"gradcheck", "path_fwd_stage"});
  EXPECT_EQ(run.code, 2);
  EXPECT_THAT(run.err, HasSubstr("has no backward"));
}

}  // namespace
}  // namespace fla_verify::testing
