#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/report/formats.h"
#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

using ::testing::_;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

const std::string kCase = "gated_delta_rule T=9 K=4 V=4 dtype=fp32";

std::string misbehaving(const std::string& variant) {
  return (build_dir() / "tests/libmisbehaving_plugin.so:").string() + variant;
}

Report bench(std::vector<std::string> arguments, int expected_code) {
  const ScratchDir scratch;
  arguments.insert(arguments.begin(), {"bench", "--json", scratch / "report.json"});
  const Finished finished = run_program(arguments);
  EXPECT_EQ(finished.code, expected_code) << finished.out << finished.err;
  return read_report(scratch / "report.json");
}

TEST(Bench, TimesBothPassesAgainstAnOpponent) {
  const auto number = MatchesRegex("[0-9.e+-]+");
  const Report report = bench({"--impl", "cpu", "--against", "oracle", "--case", kCase}, 0);
  EXPECT_THAT(
      report.tables.at(1).rows,
      ElementsAre(ElementsAre(_, "forward", "chunk", number, _, _, "definition", number, _, number),
                  ElementsAre(_, "with backward", "chunk", number, _, _, "definition", number, _, number)));
}

TEST(Bench, GivesAWrongKernelNoTime) {
  const Report report = bench({"--impl", misbehaving("overread"), "--forward-only", "--case", kCase}, 1);
  EXPECT_EQ(report.tables.at(1).rows.at(0).at(3), "fail");
}

TEST(Bench, DoesNotFailForItsOpponent) {
  const Report report =
      bench({"--impl", "cpu", "--against", misbehaving("overread"), "--forward-only", "--case", kCase}, 0);
  EXPECT_THAT(report.tables.at(1).rows.at(0).at(7), HasSubstr("(fail)"));
  EXPECT_THAT(report.notes, ::testing::Contains(HasSubstr("it is wrong in o")));
}

TEST(Bench, TimesHardInputsAgainstTheirRow) {
  const Report report = bench({"--impl", "cpu", "--hard", "--forward-only", "--case", kCase + " B=2",
                               "--case", "scaled_dot_kkt T=9 K=4 without=g"},
                              0);
  EXPECT_THAT(
      report.tables.at(0).rows,
      ElementsAre(_,
                  ElementsAre("case 1: steep gates, ragged", ContainsRegex("lengths=12,6 .*gate=steep"), _),
                  ElementsAre(_, HasSubstr("gate=none keys=parallel"), _), _,
                  ElementsAre("case 2: ragged", HasSubstr("lengths=1,7,1"), _),
                  ElementsAre("case 2: near-parallel keys", _, _)));
  const std::vector<std::string>& hard = report.tables.at(2).rows.at(0);
  EXPECT_NEAR(std::stod(hard.at(6)), std::stod(hard.at(4)) / std::stod(report.tables.at(1).rows.at(0).at(3)),
              0.02);
  EXPECT_EQ(report.cases.size(), 6);
}

TEST(Bench, JudgesAlikeWithSeveralJobs) {
  const auto verdicts = [](const std::string& jobs) {
    std::vector<std::pair<std::string, std::optional<double>>> found;
    const Report report = bench({"--impl", "cpu", "--against", "oracle", "--hard", "--jobs", jobs, "--case",
                                 kCase, "--case", "based T=9 V=4", "--case", "path_fwd_stage T=70 K=4 V=4"},
                                0);
    for (const CaseReport& c : report.cases) {
      for (const TensorVerdict& tensor : c.tensors) found.emplace_back(c.name + tensor.name, tensor.ratio);
    }
    return found;
  };
  const auto alone = verdicts("1");
  EXPECT_GT(alone.size(), 40);
  EXPECT_EQ(verdicts("4"), alone);
}

TEST(Bench, NamesTheRows) {
  const Finished finished = run_program({"bench", "--impl", "cpu", "--rows", "kda,basd"});
  EXPECT_EQ(finished.code, 2);
  EXPECT_THAT(finished.err, HasSubstr("did you mean 'based'"));
}

}  // namespace
}  // namespace fla_verify::testing
