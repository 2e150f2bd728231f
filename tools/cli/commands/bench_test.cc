#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/report/json_report.h"
#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

using ::testing::_;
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

TEST(Bench, NamesTheRows) {
  const Finished finished = run_program({"bench", "--impl", "cpu", "--rows", "kda,basd"});
  EXPECT_EQ(finished.code, 2);
  EXPECT_THAT(finished.err, HasSubstr("did you mean 'based'"));
}

}  // namespace
}  // namespace fla_verify::testing
