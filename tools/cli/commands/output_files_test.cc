// No command destroys a file of the user's, or leaves a report that is not true of its last run.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/formats/files/case_file.h"
#include "verify/report/formats.h"
#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

const char* const kCheck = "fla-verify check --case 'based T=3' --laws none ";
const char* const kReports = " --json r.json --junit r.xml --markdown=r.md --html r.html";

class OutputFiles : public ::testing::Test {
 protected:
  Finished shell(const std::string& command) const {
    return run_shell("cd " + shell_quote(scratch.path().string()) + " && " + command);
  }

  void succeed(const std::string& command) const {
    const Finished run = shell(command);
    EXPECT_EQ(run.code, 0) << command << '\n' << run.out << run.err;
  }

  void expect_kept(const std::string& file, const std::string& command, const std::string& says) const {
    const std::string before = read_text(scratch / file);
    const Finished run = shell("fla-verify " + command);
    EXPECT_EQ(run.code, 2) << command;
    EXPECT_THAT(run.err, HasSubstr(says)) << command;
    EXPECT_TRUE(read_text(scratch / file) == before) << command;
  }

  void export_two() const {
    succeed("fla-verify export -o . --case 'gla T=70 K=4 V=4' --case 'gla T=4 K=4 V=4'");
  }

  ScratchDir scratch;
};

TEST_F(OutputFiles, AReportReplacesOnlyAReportOfItsFormat) {
  export_two();
  write_file(scratch / "notes", "# Notes\n\n## fla-verify check: PASS\n");
  for (const std::string flag : {"--json", "--junit", "--markdown", "--html"}) {
    expect_kept("gla-000.safetensors", "compare " + flag + " gla-*",
                "is not a report that " + flag + " wrote");
    expect_kept("notes", "check --impl cpu " + flag + " notes", "--overwrite");
  }
  for (const std::string command :
       {"fuzz", "gradcheck", "bench", "selftest --kinds none", "campaign", "inspect gla-000.safetensors",
        "diagnose gla-000.safetensors", "run gla-000.safetensors -o new"}) {
    expect_kept("notes", command + " --json notes", "is not a report");
  }

  succeed("touch r.md");  // as from mktemp
  for (int again = 0; again < 2; ++again) succeed(kCheck + std::string("--impl cpu") + kReports);
  expect_kept("r.json", "check --html r.json", "is not a report that --html wrote");
  succeed("fla-verify inspect gla-000.safetensors --json r.json");
  succeed(kCheck + std::string("--impl cpu --json notes --overwrite"));
  EXPECT_EQ(read_report(scratch / "notes").verdict(), Verdict::pass);
}

TEST_F(OutputFiles, MergeKeepsTheReportThatAFlagTookFromAGlob) {
  Report part = {.command = "fuzz", .cases = {{.name = "based T=3", .op = "based", .status = Status::pass}}};
  for (const std::string name : {"whole0.json", "whole1.json"}) write_file(scratch / name, to_json(part));
  for (const std::string index : {"0", "1"}) {
    part.settings["shard"] = index + "/2";
    write_file(scratch / ("s" + index + ".json"), to_json(part));
  }
  expect_kept("s0.json", "merge --json s?.json", "is the report of shard 0/2");
  expect_kept("s0.json", "merge --html s?.json", "is not a report that --html wrote");
  expect_kept("s0.json", "merge --json s0.json", "REPORT is required");
  expect_kept("s0.json", "inspect --json s?.json", "shard 0/2");
  expect_kept("whole0.json", "merge --json whole?.json", "is a report of `fuzz`");

  const int first = shell("fla-verify merge s*.json --json sum.json").code;
  EXPECT_NE(first, 2);
  EXPECT_EQ(shell("fla-verify merge s*.json --json sum.json").code, first);
  EXPECT_EQ(read_report(scratch / "sum.json").cases.size(), 1);
}

TEST_F(OutputFiles, ARunThatCannotStartLeavesNoEarlierPass) {
  succeed(kCheck + std::string("--impl cpu") + kReports + " && mkdir pass && cp r.* pass");
  const std::pair<std::string, std::string> failures[] = {{"--impl absent.so", "absent.so"},
                                                          {"--impl cpu --jobs many", "many"},
                                                          {"--impl cpu --colour", "--colour"},
                                                          {"--impl ''", "empty value"},
                                                          {"--impl cpu --known absent.txt", "absent.txt"},
                                                          {"--impl cuda", "the run failed"}};
  for (const auto& [flags, says] : failures) {
    EXPECT_GE(shell("cp pass/* . && CUDA_VISIBLE_DEVICES=-1 " + (kCheck + flags) + kReports).code, 2)
        << flags;
    EXPECT_EQ(read_report(scratch / "r.json").verdict(), Verdict::inconclusive) << flags;
    EXPECT_THAT(read_text(scratch / "r.xml"), AllOf(HasSubstr("<error "), HasSubstr(says))) << flags;
    for (const char* page : {"r.md", "r.html"})
      EXPECT_THAT(read_text(scratch / page), AllOf(HasSubstr("the run failed"), Not(HasSubstr("PASS"))))
          << flags;
  }
  succeed(std::string("cp pass/* . && fla-verify check --help") + kReports + " && cmp r.json pass/r.json");
}

TEST_F(OutputFiles, ARunThatIsKilledLeavesNoEarlierPass) {
  succeed(kCheck + std::string("--impl cpu --json r.json"));
  shell(
      "{ fla-verify fuzz based --impl cpu -j1 --budget 20s --no-memory --json r.json & "
      "for i in $(seq 200); do grep -q 'not finished' r.json && break; sleep 0.05; done; kill -9 $!; }");
  EXPECT_THAT(read_report(scratch / "r.json").incomplete, HasSubstr("was killed"));
}

TEST_F(OutputFiles, ARunsOwnReportOutlastsItsError) {
  export_two();
  write_safetensors(scratch / "gla-001.safetensors", {{{"q", Tensor(DType::bf16, {1})}}, {{"op", "gla"}}});
  for (int again = 0; again < 2; ++again) {
    EXPECT_EQ(shell("fla-verify compare gla-* --json r.json").code, 2);
    EXPECT_EQ(read_report(scratch / "r.json").cases.size(), 1);
  }
}

TEST_F(OutputFiles, RunReplacesOnlyItsOwnEarlierAnswer) {
  export_two();
  const std::string run = "run gla-000.safetensors --impl ";
  for (int again = 0; again < 2; ++again) succeed("fla-verify " + run + "cpu -o out");
  expect_kept("out", run + "oracle -o out", "holds the results of cpu");
  expect_kept("out", run + "cpu --forward-only -o out", "holds another call");
  expect_kept("out", run + "cpu --set scale=0.3 -o out", "holds another call");
  expect_kept("gla-000.safetensors", "run -o gla-*", "holds another call");
  write_file(scratch / "text", "mine");
  expect_kept("text", run + "cpu -o text", "is not a case file");

  TensorFile theirs = read_safetensors(scratch / "out");
  theirs.metadata.erase(kSourceKey);
  write_safetensors(scratch / "theirs", theirs);
  expect_kept("theirs", run + "cpu -o theirs", "holds the results of another kernel");
  succeed("fla-verify " + run + "oracle -o out --overwrite");
  EXPECT_THAT(read_case_file(scratch / "out").metadata.at(kSourceKey), ::testing::StartsWith("oracle"));
}

TEST_F(OutputFiles, ACutReplacesOnlyACutOfTheSameDump) {
  export_two();
  const std::string flags = " --impl cpu --precision fp32";
  for (int again = 0; again < 2; ++again)
    EXPECT_EQ(shell("fla-verify diagnose gla-000.safetensors --cut small" + flags).code, 1);
  expect_kept("small", "diagnose gla-001.safetensors --cut small" + flags, "was not cut from");
  expect_kept("gla-000.safetensors", "diagnose --cut gla-*" + flags, "was not cut from");
}

TEST_F(OutputFiles, ExportAddsToAFolder) {
  const auto line_in = [&](const std::string& number) {
    return read_case_file(scratch / ("gla-" + number + ".safetensors")).metadata.at(kCaseKey);
  };
  const std::string command = "export -o . --case 'gla K=4 V=4 T=";
  write_file(scratch / "gla-001.npz", "results that a new case must not be paired with");
  succeed("fla-verify " + command + "3'");
  EXPECT_THAT(shell("fla-verify " + command + "5'").out, HasSubstr("also keeps 1 case"));
  succeed("fla-verify " + command + "3' && fla-verify " + command + "3' --forward-only");
  EXPECT_THAT(line_in("000"), HasSubstr("T=3"));
  EXPECT_THAT(line_in("002"), HasSubstr("T=5"));
  EXPECT_FALSE(read_case_file(scratch / "gla-003.safetensors").call.backward());
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.path()), {}), 4);

  succeed("fla-verify run gla-000.safetensors -o gla-000.safetensors --impl cpu");
  expect_kept("gla-000.safetensors", command + "3'", "holds results");
  expect_kept("gla-000.safetensors", command + "3 scale=0.3' --convention ggml", "rules it out");
}

}  // namespace
}  // namespace fla_verify::testing
