#include "verify/findings/report.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "reference/tensor/error.h"
#include "verify/report/formats.h"
#include "verify/report/terminal.h"
#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

CaseReport case_of(const std::string& op, Status status, double ratio = 0.25) {
  const TensorVerdict o = {
      .name = "o", .status = status, .ratio = ratio, .rows = 10, .map = {1, 2, 1, {0.1F, 0.2F}}};
  return {.name = op + " T=3", .op = op, .status = status, .tensors = {o}};
}

TEST(Report, PassesOnlyWithAConclusivePassForEveryOperator) {
  Report report;
  EXPECT_EQ(report.exit_code(), 3);
  report.operators = {"kda", "gla"};
  report.cases = {case_of("kda", Status::pass), case_of("gla", Status::inconclusive),
                  case_of("gla", Status::skipped)};
  EXPECT_EQ(report.exit_code(), 3);
  EXPECT_THAT(to_terminal(report), HasSubstr("NOT VERIFIED  no case of gla passed"));
  EXPECT_THAT(to_junit(report), HasSubstr(R"(errors="1")"));

  report.add(case_of("gla", Status::pass));
  EXPECT_EQ(report.exit_code(), 0);
  report.incomplete = "interrupted";
  EXPECT_EQ(report.exit_code(), 3);
  report.add(case_of("gla", Status::timeout));
  EXPECT_EQ(report.exit_code(), 1);
  report.incomplete.clear();
  report.cases.back().known = true;
  EXPECT_EQ(report.exit_code(), 0);
}

TEST(Report, ALongRunKeepsOnlyTheMapsThatAPageShows) {
  Report report;
  for (int i = 0; i < 1000; ++i)
    report.add(case_of("kda", i == 7 ? Status::fail : Status::pass, i == 300 ? 0.9 : 0.2));
  report.drop_unused_maps();
  for (int i = 0; i < 1000; ++i)
    EXPECT_EQ(!report.cases[i].tensors[0].map.cells.empty(), i == 7 || i == 300) << i;
}

TEST(Terminal, ShowsEachFaultOnceAndFirst) {
  CaseReport failure = case_of("path_attn", Status::pass);
  failure.status = Status::fail;
  failure.tensors.push_back({.name = "dv", .status = Status::fail, .ratio = 31.2});
  failure.where = "head 1";
  failure.needs = "K ≠ V";
  failure.replay = "fla-verify check";
  failure.signature = "dv";
  Report report = {.cases = {case_of("path_attn", Status::pass), failure, failure, failure}};
  report.cases[0].tensors[0].blind_share = 0.1;

  const std::string text = to_terminal(report);
  EXPECT_THAT(text, StartsWith("FAIL  path_attn  dv is 31× over its limit; o passes\n"
                               "  case    path_attn T=3\n"
                               "  where   head 1\n"
                               "  needs   K ≠ V\n"
                               "  also    2 more cases with this fault\n"
                               "  replay  fla-verify check\n\nSummary"));
  EXPECT_THAT(text, HasSubstr("0.25 (o)       90.0%"));
  EXPECT_THAT(text, HasSubstr("FAIL  3 of 4 cases failed, with 1 distinct fault"));
}

TEST(Terminal, GivesPlainErrorsAndTheFinestPrecisionThatEveryPassMet) {
  Report report;
  for (const auto& [error, met] : {std::pair(0.001, "fp32"), {0.002, "tf32"}, {0.009, "fp32"}}) {
    CaseReport& c = report.cases.emplace_back(case_of("kda", Status::pass));
    c.precision = "bf16";
    c.tensors[0].relative_error = error;
    c.tensors[0].precision_met = met;
  }
  CaseReport& failure = report.cases.emplace_back(case_of("kda", Status::fail));
  failure.tensors[0].relative_error = 0.5;
  failure.tensors[0].first = Location{.head = 1, .channel = 63};
  EXPECT_THAT(to_terminal(report),
              ::testing::AllOf(::testing::ContainsRegex("kda +bf16 +tf32 +o 0.002"),
                               HasSubstr("off by  o 0.5"), HasSubstr("head 1, channel 63")));
}

TEST(JsonReport, ReadsBackWhole) {
  CaseReport c = case_of("kda", Status::crash);
  c.tensors.push_back({"dk",
                       Status::fail,
                       std::nullopt,
                       "finite",
                       "a note",
                       Location{0, 1, 512},
                       Location{0, 1, 600},
                       Location{.row = 3},
                       {1},
                       9,
                       2,
                       0.5,
                       HUGE_VAL,
                       "fp32",
                       {1, 2, 1, {0.1F, HUGE_VALF}}});
  c.findings = {{"memory", "o", "written past its end"}};
  c.after = {"kda T=1"};
  c.index = 0;
  c.known = true;
  const Report report = {.command = "fuzz",
                         .settings = {{"seed", "7"}},
                         .cases = {c, case_of("gla", Status::pass)},
                         .coverage = {{"kda", {{{"gate=steep", 3}}, 1, 2}}},
                         .tables = {{"t", "c", {"a"}, {{"1"}}}},
                         .seconds = 1.5};

  const std::string text = to_json(report);
  EXPECT_THAT(text, StartsWith(R"({"schema": 1, "verdict": "pass")"));
  EXPECT_THAT(text, HasSubstr(R"("first":{"head":1,"sequence":0,"token":512})"));
  EXPECT_THAT(text, HasSubstr(R"("ratio":null)"));
  const Report read = parse_report(text);
  EXPECT_EQ(to_json(read), text);
  EXPECT_TRUE(std::isinf(read.cases.at(0).tensors.at(1).map.cells.at(1)));
  EXPECT_EQ(read.coverage.at("kda").features.at("gate=steep"), 3);
  EXPECT_EQ(read.cases.at(0).findings.at(0).message, "written past its end");
}

TEST(JsonReport, RefusesWhatIsNotOne) {
  for (const char* text : {"", "[]", R"({"schema": 2, "cases": []})", R"({"schema": 1, "cases": [3]})",
                           R"({"schema": 1, "cases": [{"case": "kda", "status": "fine"}]})",
                           R"({"schema": 1, "cases": [{"case": "kda"}]})"}) {
    EXPECT_THROW(parse_report(text), InputError) << text;
  }
}

TEST(Text, AQuotedWordReachesTheProgramAsItIs) {
  for (const std::string word :
       {"", "plain", "two words", "it's", "$(false) `false` $HOME", "a\nb", "*", "~", "\\", "#;&|"}) {
    EXPECT_EQ(run_shell(shell_command({"printf", "[%s]", word})).out, "[" + word + "]");
  }
}

TEST(Text, NothingThatAKernelPrintsControlsTheTerminal) {
  EXPECT_EQ(printable("K ≠ V\x1b[2J\r\xff\xc0\x80"), "K ≠ V\\x1b[2J\\x0d\\xff\\xc0\\x80");
  CaseReport c = case_of("kda", Status::crash);
  c.name = c.message = c.printed = "\x1b[2J\nPASS  forged";
  const std::string text = to_terminal(Report{.cases = {c}});
  EXPECT_THAT(text, Not(HasSubstr("\x1b")));
  EXPECT_THAT(text, Not(HasSubstr("\nPASS")));
}

}  // namespace
}  // namespace fla_verify::testing
