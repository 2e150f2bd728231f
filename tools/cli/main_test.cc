#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(Startup, ShortensOpenMpsSpinningUnlessTheUserChose) {
  const auto settings = [](const std::string& given) {
    const std::string clean = "env -u GOMP_SPINCOUNT -u OMP_WAIT_POLICY OMP_DISPLAY_ENV=verbose ";
    return run_shell(clean + given + " fla-verify --version").err;
  };
  if (settings("").find("GOMP_SPINCOUNT") == std::string::npos) GTEST_SKIP() << "not GCC's OpenMP";
  for (const char* given : {"", "OMP_PROC_BIND=true"})
    EXPECT_THAT(settings(given), AllOf(HasSubstr("GOMP_SPINCOUNT = '2000'"), Not(HasSubstr("'300000'"))));
  for (const char* given : {"GOMP_SPINCOUNT=7", "OMP_WAIT_POLICY=active"})
    EXPECT_THAT(settings(given), Not(HasSubstr("GOMP_SPINCOUNT = '2000'"))) << given;
}

// The flags that take a value are read from each command's help, so a new one is covered too.
TEST(Arguments, NoFlagTakesAnEmptyValue) {
  int flags = 0;
  for (const std::string command : {"check", "fuzz", "gradcheck", "run", "compare", "export", "inspect",
                                    "diagnose", "selftest", "bench", "campaign", "merge"}) {
    const std::string listed =
        run_shell("fla-verify " + command + R"( --help | sed -nE 's/^ +(-.,)?(--[a-z-]+) (TEXT|N).*/\2/p')")
            .out;
    for (const std::string& flag : split_lines(listed)) {
      const Finished run = run_program({command, flag, ""});
      EXPECT_EQ(run.code, 2) << command << ' ' << flag;
      EXPECT_THAT(run.err, HasSubstr(flag + " is followed by an empty value"));
      ++flags;
    }
  }
  EXPECT_GT(flags, 100);
}

TEST(Arguments, AVariableThatIsNotSetIsRefusedInEveryForm) {
  const std::pair<std::string, std::string> mistakes[] = {
      {"gradcheck --case 'based T=3' --impl=", "--impl is followed"},
      {"check --case 'based T=3' --convention= --forward-only", "--convention is followed"},
      {"check --case 'based T=3' --convention ' , '", "--convention is followed"},
      {"check --case 'based T=3' --json --forward-only", "--json has no value before --forward-only"},
      {"check ''", "check is followed"},
      {"compare dump --set scale=", "--set gives scale an empty value"}};
  for (const auto& [arguments, says] : mistakes) {
    const Finished run = run_shell("fla-verify " + arguments);
    EXPECT_EQ(run.code, 2) << arguments;
    EXPECT_THAT(run.err, HasSubstr(says));
  }
}

}  // namespace
}  // namespace fla_verify::testing
