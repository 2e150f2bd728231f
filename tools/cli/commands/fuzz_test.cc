// `check`, `fuzz` and `list`, through the real program.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "reference/core/operator.h"
#include "verify/report/formats.h"
#include "verify/testing/program.h"

namespace fla_verify {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using testing::run_program;
using testing::run_shell;

// Misbehaves on calls of more than four tokens.
std::string misbehaving(const std::string& how) {
  return (testing::build_dir() / "tests/libmisbehaving_plugin.so").string() + ":" + how;
}

class Program : public ::testing::Test {
 protected:
  // Returns the exit code, and leaves the report in `report`.
  int run(std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"--json", json});
    const int code = run_program(arguments).code;
    report = read_report(json);
    return code;
  }

  const CaseReport& first_failure() {
    return *std::ranges::find_if(report.cases, is_failure, &CaseReport::status);
  }

  testing::ScratchDir scratch;
  std::string json = scratch / "report.json";
  Report report;
};

TEST_F(Program, SaysThatTheCpuRanWhereThereIsNoGpu) {
  const testing::Finished by_default = run_shell("CUDA_VISIBLE_DEVICES= fla-verify check --case 'based T=3'");
  EXPECT_EQ(by_default.code, 0);
  EXPECT_THAT(by_default.out, AllOf(HasSubstr("No CUDA kernel ran"), HasSubstr("PASS")));
  EXPECT_EQ(run_shell("CUDA_VISIBLE_DEVICES= fla-verify check --impl cuda --case 'based T=3'").code, 3);
}

TEST_F(Program, ExportsASuiteInsideLimits) {
  const std::vector<std::string> command{"export",          "gla",     "--out",
                                         scratch / "cases", "--limit", "K=4 V=4 dtype=fp16"};
  const testing::Finished exported = run_program(command);
  EXPECT_THAT(exported.out,
              AllOf(HasSubstr("H=2 HV=6 K=4 V=4 dtype=fp16"), ::testing::Not(HasSubstr("K=64"))));
  EXPECT_EQ(run_shell("fla-verify " + shell_command(command) + " --case 'gla T=2'").code, 2);
}

TEST_F(Program, FuzzesEveryOperator) {
  EXPECT_EQ(run({"fuzz", "--impl", "cpu", "--cases", "2", "--seed", "1", "--no-memory"}), 3);
  EXPECT_THAT(report.unverified, ::testing::Each(HasSubstr("too few cases")));
  EXPECT_EQ(report.cases.size(), 2 * operators().size());
  EXPECT_EQ(report.coverage.size(), operators().size());
}

TEST_F(Program, ShrinksEachKindOfMisbehaviourToALineThatReplaysIt) {
  const std::pair<std::string, Status> kinds[] = {{"segfault", Status::crash},
                                                  {"exit", Status::crash},
                                                  {"error", Status::fail},
                                                  {"overwrite", Status::fail},
                                                  {"overread", Status::fail}};
  for (const auto& [how, status] : kinds) {
    SCOPED_TRACE(how);
    EXPECT_EQ(run({"fuzz", "--impl", misbehaving(how), "--cases", "3", "--seed", "1", "--no-memory", "--set",
                   "K=4 V=4 dtype=fp32 layout=dense"}),
              1);
    EXPECT_EQ(report.cases.size(), 3);
    EXPECT_EQ(first_failure().status, status);
    EXPECT_THAT(first_failure().shrunk, HasSubstr("T=5 H=1"));
    EXPECT_EQ(run_shell(first_failure().replay).code, 1);
  }
}

TEST_F(Program, ShrinksAHang) {
  EXPECT_EQ(run({"check", "--impl", misbehaving("sleep"), "--timeout", "300ms", "--case", "gdn T=6 K=1 V=1"}),
            1);
  EXPECT_EQ(first_failure().status, Status::timeout);
  EXPECT_EQ(first_failure().shrunk, "gated_delta_rule T=5 H=1 K=1 V=1");
}

TEST_F(Program, TheEmulatedKernelsPassTheCasesThatOnceFailed) {
  const std::filesystem::path plugin = testing::build_dir() / "lib/libfla_verify_emulated.so";
  if (!std::filesystem::exists(plugin)) GTEST_SKIP() << "this build has no emulation";
  std::vector<std::string> arguments{"check", "--impl", plugin.string() + ":chunk", "--laws", "none"};
  for (const std::string& line :
       split_lines(read_text(testing::source_dir() / "gpu/testing/regressions.txt"))) {
    if (!line.starts_with('#')) arguments.insert(arguments.end(), {"--case", line});
  }
  EXPECT_EQ(run(arguments), 0);
  for (const CaseReport& c : report.cases) EXPECT_EQ(c.status, Status::pass) << c.name;
}

TEST_F(Program, AKnownEntryIsHeldToTheLawThatItRecords) {
  write_file(scratch / "known.txt",
             "gated_delta_rule T=2 H=1 K=1 V=1 output_final_state=false -> prefill_then_decode\n");
  EXPECT_EQ(run({"check", "--impl", "mutant:tail-last-row", "--known", scratch / "known.txt", "--laws",
                 "split_and_resume,prefill_then_decode", "--case", "gdn T=1 H=1 K=1 V=1 gate=none"}),
            0);
  EXPECT_TRUE(first_failure().known);
}

TEST_F(Program, OneKnownEntryLeavesACaseThatTheNextCanJudge) {
  write_file(scratch / "known.txt",
             "gdn T=2 H=1 K=2 V=2 -> dbeta dg dk dq final_state o\n"
             "gdn lengths=1,1 H=1 K=1 V=1 -> dbeta dg dk dq final_state o\n");
  const std::string line =
      "gdn lengths=3,192,47,94,0 H=3 K=16 V=16 dtype=fp32 use_k_l2norm=true output_final_state=false "
      "without=g,dfinal_state beta=near_one values=integers state=large cotangent=fading seed=1989";
  EXPECT_EQ(run({"check", "--impl", "mutant:state-handoff", "--known", scratch / "known.txt", "--case", line,
                 "--case", "gdn T=1"}),
            0);
}

TEST_F(Program, NothingVerifiedIsNoPass) {
  EXPECT_EQ(run({"check", "--impl", misbehaving("refuse"), "--case", "gdn T=5"}), 3);
  EXPECT_EQ(run({"check", "based", "--impl", misbehaving("honest")}), 3);
  EXPECT_EQ(report.cases.at(0).status, Status::skipped);
}

TEST_F(Program, CtrlCWritesTheReportSoFar) {
  // The signal goes out when the first line of progress comes in.
  const std::string fuzz =
      "fla-verify fuzz scaled_dot_kkt --impl cpu --budget 1h --no-memory --json " + shell_quote(json);
  const std::string pid = shell_quote((scratch / "pid").string());
  run_shell("sh -c " + shell_quote("echo $$ >" + pid + "; exec " + fuzz) +
            " 2>&1 | (read line; kill -INT $(cat " + pid + "); cat)");
  report = read_report(json);
  EXPECT_EQ(report.incomplete, "interrupted");
  EXPECT_FALSE(report.cases.empty());
  EXPECT_EQ(report.exit_code(), 3);
}

TEST_F(Program, BadUsageExitsWithTwoAndSaysHowToFixIt) {
  const std::vector<std::string> mistakes[] = {{"chekc"},
                                               {"check", "--bogus"},
                                               {"check", "basd"},
                                               {"check", "--case", "based Q=1"},
                                               {"check", "--impl", "nonsense"},
                                               {"check", "--precision", "fp8"},
                                               {"check", "--laws", "gravity"},
                                               {"check", "--known", scratch / "missing"},
                                               {"fuzz", "--cases", "0"},
                                               {"fuzz", "--budget", "soon"},
                                               {"fuzz", "--shard", "4/4"},
                                               {"fuzz", "--impl", "cpu", "--set", "dtyp=fp16"},
                                               {"list", "nonsense"}};
  for (const std::vector<std::string>& arguments : mistakes) {
    const testing::Finished finished = run_program(arguments);
    EXPECT_EQ(finished.code, 2) << shell_command(arguments);
    EXPECT_THAT(finished.err, AllOf(HasSubstr("cause:"), HasSubstr("fix:"))) << shell_command(arguments);
  }
}

TEST_F(Program, ListsWhatThereIs) {
  EXPECT_THAT(run_program({"list"}).out,
              AllOf(HasSubstr("gated_oja_rule"), HasSubstr("gate=steep"), HasSubstr("lengths")));
  EXPECT_THAT(run_program({"list", "based"}).out, AllOf(HasSubstr("use_norm"), HasSubstr("[B, T, HQ, K]")));
}

}  // namespace
}  // namespace fla_verify
