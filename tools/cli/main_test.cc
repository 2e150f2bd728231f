#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(Startup, ShortensOpenMpsSpinningUnlessTheUserChose) {
  const auto settings = [](const std::string& given) {
    const std::string clean = "env -u GOMP_SPINCOUNT -u OMP_WAIT_POLICY OMP_DISPLAY_ENV=verbose ";
    return run_shell(clean + given + " fla-verify --version").err;
  };
  if (settings("").find("GOMP_SPINCOUNT") == std::string::npos) GTEST_SKIP() << "not GCC's OpenMP";
  EXPECT_THAT(settings(""), HasSubstr("GOMP_SPINCOUNT = '2000'"));
  for (const char* given : {"GOMP_SPINCOUNT=7", "OMP_WAIT_POLICY=active", "OMP_PROC_BIND=true"})
    EXPECT_THAT(settings(given), Not(HasSubstr("GOMP_SPINCOUNT = '2000'"))) << given;
}

TEST(Arguments, AnEmptyValueNeverChangesWhichKernelIsJudged) {
  const std::pair<std::string, std::string> mistakes[] = {
      {"check --case 'based T=3' --impl ''", "--impl is followed by an empty value"},
      {"gradcheck --case 'based T=3' --impl=", "--impl is followed"},
      {"check --case 'based T=3' --convention= --forward-only", "--convention is followed"}};
  for (const auto& [arguments, says] : mistakes) {
    const Finished run = run_shell("fla-verify " + arguments);
    EXPECT_EQ(run.code, 2) << arguments;
    EXPECT_THAT(run.err, HasSubstr(says));
  }
  EXPECT_EQ(run_shell("fla-verify check --case 'based T=3' --impl cpu --json '' --known ''").code, 0);
}

}  // namespace
}  // namespace fla_verify::testing
