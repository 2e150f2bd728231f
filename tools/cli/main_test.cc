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

}  // namespace
}  // namespace fla_verify::testing
