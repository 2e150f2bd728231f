#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "fuzz/run.h"
#include "reference/tensor/error.h"
#include "verify/formats/files/io.h"
#include "verify/testing/fake.h"
#include "verify/testing/paths.h"

namespace fla_verify {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using Bug = std::function<void(const Call&, Run&)>;
using Lines = std::vector<std::string>;

void scale(Run& run, const std::string& name, double factor) {
  const auto found = run.results.find(name);
  if (found == run.results.end()) return;
  Tensor& tensor = found->second;
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, tensor.get(i) * factor);
}

Bug scaled_past(int64_t length, const std::string& name, double factor) {
  return [=](const Call& call, Run& run) {
    if (call.size("T") > length) scale(run, name, factor);
  };
}

// Scales the tokens [first, last) of o, in calls of more than `length`.
Bug tokens_scaled(int64_t length, int64_t first, int64_t last, double factor) {
  return [=](const Call& call, Run& run) {
    const int64_t tokens = call.size("T");
    Tensor& o = run.results.at("o");
    for (int64_t i = 0; i < o.size() && tokens > length; ++i) {
      const int64_t token = i / (o.shape()[2] * o.shape()[3]) % tokens;
      if (token >= first && token < last) o.set(i, o.get(i) * factor);
    }
  };
}

const Bug kLateRows = tokens_scaled(64, 64, 1000, 1.05);
const Bug kHalvedDg = scaled_past(64, "dg", 0.5);
const Bug kCrash = [](const Call& call, Run& run) {
  if (call.size("T") > 64) run.outcome = Run::Outcome::crash;
};
const std::string kListed = "simple_gla T=65 H=1 K=2 V=2";

class Known : public ::testing::Test {
 protected:
  // Checks a few cases, with a list of these lines.
  Report check(const std::vector<Bug>& bugs, const Lines& lines) {
    write_file(scratch / "known.txt", fmt::format("{}", fmt::join(lines, "\n")));
    plan.known = read_case_list(scratch / "known.txt");
    std::vector<Case> parsed;
    parsed.reserve(cases.size());
    for (const std::string& keys : cases) parsed.push_back(Case::parse("simple_gla K=4 V=4 " + keys));
    const auto open = [&](int, int) {
      const auto fake = std::make_shared<testing::FakeImplementation>();
      fake->tamper = [&](const Call& call, auto&, auto& run) {
        for (const Bug& bug : bugs) bug(call, run);
      };
      return fake;
    };
    return run_check(open, plan, parsed);
  }

  Verdict verdict(const std::vector<Bug>& bugs, const Lines& lines) { return check(bugs, lines).verdict(); }

  // The lines that the report offers for the list.
  static Lines offered(const Report& report) {
    Lines lines;
    for (const std::string& note : report.notes) {
      if (note.starts_with("To expect")) lines.push_back(note.substr(note.find(": ") + 2));
    }
    return lines;
  }

  // The same without their extents.
  static Lines words_offered(const Report& report) {
    Lines lines = offered(report);
    for (std::string& line : lines) {
      for (size_t open = line.find('['); open != std::string::npos; open = line.find('['))
        line.erase(open, line.find(']') + 1 - open);
    }
    return lines;
  }

  testing::ScratchDir scratch;
  RunPlan plan;
  Lines cases{"T=9", "T=70", "T=128 dtype=fp16", "T=130 H=1 HV=2", "T=80 gate=steep"};
};

TEST_F(Known, AStoredLineStillExcusesItsFaultAndIsOfferedARecord) {
  const Report report = check({kHalvedDg}, {"# dg -> halved", kListed + "  # fails: o"});
  EXPECT_EQ(report.verdict(), Verdict::pass);
  EXPECT_THAT(report.notes,
              ElementsAre(EndsWith("write: simple_gla T=65 H=1 K=1 V=1 -> dg[error=50%] unless T=64")));
}

TEST_F(Known, TheOfferedLinesExcuseAFaintFaultInOneRound) {
  plan.check.gradients = false;
  cases = {"T=128 H=2",      "T=9", "T=65 H=8", "T=66 B=4", "T=65 dtype=fp16", "T=600 dtype=fp32",
           "T=70 gate=steep"};
  for (const bool shrink : {true, false}) {
    plan.triage.shrink = shrink;
    const Lines lines = offered(check({kLateRows}, {}));
    EXPECT_THAT(lines, Each(HasSubstr("token>=64]")));
    EXPECT_EQ(verdict({kLateRows}, lines), Verdict::pass) << lines.at(0);
  }
}

TEST_F(Known, ALargerErrorOrOneInOtherRowsIsNotExcused) {
  plan.check.gradients = false;
  cases = {"T=100 dtype=fp16", "T=9", "T=200 dtype=fp16"};
  const Lines lines = offered(check({kLateRows}, {}));
  ASSERT_EQ(verdict({kLateRows}, lines), Verdict::pass);
  EXPECT_THAT(check({tokens_scaled(64, 64, 1000, 1.12)}, lines).notes, Contains(HasSubstr("has grown")));

  for (const Bug& bug : {tokens_scaled(64, 64, 1000, 100), tokens_scaled(128, 64, 1000, 2),
                         tokens_scaled(128, 0, 64, 0), tokens_scaled(128, 3, 4, 1.05)}) {
    const Report report = check({kLateRows, bug}, lines);
    EXPECT_EQ(report.verdict(), Verdict::fail);
    Lines both = offered(report);
    both.insert(both.begin(), lines.begin(), lines.end());
    EXPECT_EQ(verdict({kLateRows, bug}, both), Verdict::pass) << both.back();
  }
}

TEST_F(Known, AWorseFaultIsNotShrunkIntoTheKnownOne) {
  plan.check.gradients = false;
  cases = {"T=200 dtype=fp16"};
  const Lines lines = offered(check({kLateRows}, {}));
  EXPECT_THAT(check({kLateRows, tokens_scaled(128, 0, 64, 0)}, lines).cases.back().shrunk,
              HasSubstr("T=129"));
}

TEST_F(Known, ALineWithoutExtentsDoesNotExcuseRowsBeforeTheLengthThatItNeeds) {
  cases = {"T=9", "T=200 dtype=fp16"};
  for (const std::string record : {"", " -> o unless T=64"}) {
    const Lines list{kListed + " dtype=fp16" + record};
    EXPECT_EQ(verdict({kLateRows}, list), Verdict::pass);
    EXPECT_EQ(verdict({kLateRows, tokens_scaled(128, 0, 64, 0)}, list), Verdict::fail);
  }
}

TEST_F(Known, ExtentsReadAsTheyAreWritten) {
  const std::string line =
      kListed + " -> dg[error=inf%,head>=1] o[error=0.62%,error<=15%,token>=64] unless T=64";
  for (const std::string& spelled :
       {line,
        kListed + " -> o [error = 0.62%, error <= 15%, token >= 64], dg[head>=1,error=inf%] unless T=64"}) {
    write_file(scratch / "list", spelled);
    EXPECT_EQ(read_case_list(scratch / "list").at(0).text(), line);
  }
  for (const char* record :
       {"o[", "o[error=5]", "o[token>=-1]", "o[rows>=1]", "[token>=1]", "crash[head>=1]"}) {
    write_file(scratch / "list", kListed + " -> " + record);
    EXPECT_THROW(read_case_list(scratch / "list"), InputError) << record;
  }
}

TEST_F(Known, AWrongGradientDoesNotExcuseAnOutput) {
  for (const std::string& line : {kListed, kListed + " -> dg"}) {
    EXPECT_THAT(words_offered(check({kHalvedDg, scaled_past(128, "o", NAN)}, {line})),
                ElementsAre("simple_gla T=129 H=1 K=1 V=1 -> nonfinite o unless T=128"));
    EXPECT_EQ(verdict({kHalvedDg, scaled_past(128, "o", 0.8)}, {line}), Verdict::fail);
  }
}

TEST_F(Known, ARecordExcusesOnlyItsWords) {
  const Bug stray = [](const Call& call, auto& run) {
    if (call.size("T") > 128) run.memory_faults.push_back({"o", "a write past its end"});
  };
  const Bug wide = [](const Call& call, auto& run) {
    if (call.size("K") > 2) scaled_past(64, "dk", 0)(call, run);
  };
  for (const Bug& bug : {stray, wide, scaled_past(128, "dg", NAN), scaled_past(128, "dq", 0.5),
                         scaled_past(100, "o", 0.8), scaled_past(100, "dq", 1e4)}) {
    EXPECT_EQ(verdict({kHalvedDg, bug}, {kListed + " -> dg"}), Verdict::fail);
  }
  EXPECT_EQ(verdict({kHalvedDg, wide}, {kListed + " -> dg dk"}), Verdict::pass);
}

TEST_F(Known, ALineWithNoRecordExcusesOneFault) {
  const Bug faint = scaled_past(64, "o", 1.05);
  EXPECT_EQ(verdict({faint}, {kListed}), Verdict::pass);
  EXPECT_EQ(verdict({faint, scaled_past(64, "final_state", 1.1)}, {kListed}), Verdict::pass);
  EXPECT_EQ(verdict({kHalvedDg, scaled_past(127, "dv", NAN)}, {kListed}), Verdict::fail);
  EXPECT_EQ(verdict({faint, scaled_past(100, "final_state", 0)}, {kListed}), Verdict::fail);

  const std::vector<Bug> bugs{faint, scaled_past(64, "final_state", 0)};
  const Report report = check(bugs, {kListed});
  EXPECT_EQ(report.verdict(), Verdict::fail);
  EXPECT_THAT(report.notes,
              Contains(HasSubstr("'final_state' is too wrong to be taken for the same fault as 'o'")));
  EXPECT_EQ(verdict(bugs, {kListed, offered(report).at(0)}), Verdict::pass);
}

TEST_F(Known, AStoredLineExcusesACaseThatShowsItsFaultInAnotherTensorAlone) {
  const Bug by_width = [](const Call& call, auto& run) {
    scaled_past(64, call.size("K") > 2 ? "dq" : "dg", 0.5)(call, run);
  };
  EXPECT_EQ(verdict({by_width}, {kListed}), Verdict::pass);
}

TEST_F(Known, ACaseThatOutlastsTheFirstNeedLosesTheOthers) {
  const Bug sooner_if_packed = [](const Call& call, auto& run) {
    const bool exposed = call.packed() || call.tensor("q").dtype() == DType::fp32;
    if (exposed) kHalvedDg(call, run);
  };
  const Lines list{"simple_gla lengths=65 K=2 V=2 -> dg"};
  cases = {"T=9", "lengths=70 dtype=fp32"};
  EXPECT_EQ(verdict({sooner_if_packed}, list), Verdict::pass);
  cases = {"T=9", "T=70 dtype=fp32"};
  EXPECT_EQ(verdict({sooner_if_packed}, list), Verdict::fail);
}

TEST_F(Known, AStoredLineExcusesTheNanThatItsTriggerGivesElsewhere) {
  const Bug assumes_dense = [](const Call& call, auto& run) {
    const DType dtype = call.tensor("q").dtype();
    if (dtype != DType::bf16) scale(run, "dg", dtype == DType::fp16 ? NAN : 0.5);
  };
  const std::string line = "simple_gla T=2 K=2 V=2 dtype=fp32";
  EXPECT_EQ(verdict({assumes_dense}, {line}), Verdict::pass);
  EXPECT_EQ(verdict({assumes_dense}, {line + " -> dg"}), Verdict::fail);
}

TEST_F(Known, TheOfferedRecordHasATensorInWhichTheFaultIsTooFaintForItsCase) {
  const std::vector<Bug> bugs{kHalvedDg, scaled_past(64, "dq", 1.004)};
  const Report first = check(bugs, {});
  EXPECT_THAT(words_offered(first), ElementsAre("simple_gla T=65 H=1 K=1 V=1 -> dg dq unless T=64"));
  const Report report = check(bugs, offered(first));
  EXPECT_EQ(report.verdict(), Verdict::pass);
  EXPECT_EQ(Symptom::of(report.cases.front()).text(), "dg");
}

TEST_F(Known, AFaultThatSpreadsFailsUntilItIsListedAgain) {
  cases.emplace_back("T=9 without=g");
  Lines lines = offered(check({kHalvedDg}, {}));
  lines.push_back(lines.at(0));  // neither may excuse the other's spread
  const Bug everywhere = scaled_past(0, "dg", 0.5);
  const Report spread = check({everywhere}, lines);
  EXPECT_EQ(spread.verdict(), Verdict::fail);
  EXPECT_THAT(spread.notes, Contains(EndsWith("now fails too: simple_gla T=64 H=1 K=1 V=1")));
  lines.push_back(offered(spread).at(0));
  EXPECT_EQ(verdict({everywhere}, lines), Verdict::pass);
}

TEST_F(Known, ASparedCaseThatFailsInAnotherWayNeedsItsOwnEntry) {
  cases = {"T=9"};
  const Bug crash_if_whole = [](const Call& call, auto& run) {
    if (call.size("T") == 64) run.outcome = Run::Outcome::crash;
  };
  Lines lines{kListed + " -> dg unless T=64"};
  const Report report = check({kHalvedDg, crash_if_whole}, lines);
  EXPECT_EQ(report.verdict(), Verdict::fail);
  ASSERT_THAT(offered(report), ElementsAre(HasSubstr("-> crash")));
  lines.push_back(offered(report)[0]);
  EXPECT_EQ(verdict({kHalvedDg, crash_if_whole}, lines), Verdict::pass);
}

TEST_F(Known, NoOfferedLineSparesACaseThatAlreadyFailsWithItsWords) {
  cases = {"T=9", "T=70"};
  const std::vector<Bug> bugs{scaled_past(64, "o", 0.5), scaled_past(16, "dv", 0.5)};
  const std::string note = check(bugs, {kListed}).notes.at(0);
  for (const std::string& line : {offered(check(bugs, {})).at(0), note.substr(note.rfind(": ") + 2)}) {
    const Report report = check(bugs, {line});
    EXPECT_THAT(report.notes, Each(Not(HasSubstr("should spare")))) << line;
    ASSERT_THAT(words_offered(report), ElementsAre("simple_gla T=17 H=1 K=1 V=1 -> dv unless T=16")) << line;
    EXPECT_EQ(verdict(bugs, {line, offered(report)[0]}), Verdict::pass) << line;
  }
}

TEST_F(Known, ARecordDoesNotReachACaseThatLacksALaterNeed) {
  const auto when_packed = [](const Bug& bug) {
    return [bug](const Call& call, auto& run) {
      if (call.packed()) bug(call, run);
    };
  };
  const Bug several = [](const Call& call, auto& run) {
    if (call.sequences().size() > 1) scale(run, "dg", 0);
  };
  cases = {"lengths=70", "lengths=3,5"};
  const Lines lines = offered(check({when_packed(kHalvedDg)}, {}));
  EXPECT_THAT(lines,
              ElementsAre(EndsWith("V=1 -> dg[error=50%] unless T=65 lengths=default unless lengths=64")));
  EXPECT_EQ(verdict({when_packed(kHalvedDg)}, lines), Verdict::pass);
  EXPECT_EQ(verdict({when_packed(kHalvedDg), several}, lines), Verdict::fail);
}

TEST_F(Known, NeedsAreFoundForASlowKernelAndForOneThatTakesWholeChunks) {
  const Bug scaled = [](const Call& call, auto& run) {
    if (call.number("scale") == 0.3) scale(run, "dg", 0);
  };
  const Bug whole = [](const Call& call, auto& run) {
    if (call.size("T") % 64 != 0) run.outcome = Run::Outcome::unsupported;
  };
  const Lines list{"simple_gla T=128 H=1 K=2 V=2"};
  for (const double seconds : {120, 0}) {
    plan.triage.time_per_fault = std::chrono::duration<double>(seconds);
    cases = {"T=64", "T=192"};
    EXPECT_EQ(verdict({kHalvedDg, whole}, list), Verdict::pass) << seconds;
    cases = {"T=64", "T=64 scale=0.3"};
    EXPECT_EQ(verdict({kHalvedDg, whole, scaled}, list), Verdict::fail) << seconds;
  }
}

TEST_F(Known, SaysWhenItKeepsCopiesFromBeingChecked) {
  cases = {"T=9 copies=2", "T=70 copies=2"};
  EXPECT_THAT(check({kHalvedDg}, {kListed + " -> dg"}).notes,
              ElementsAre(::testing::ContainsRegex("copies of this case.*T=70")));
}

TEST_F(Known, SparedCasesReadAsTheyAreWritten) {
  const std::vector<std::pair<std::string, Lines>> neighbours{
      {"T=70 lengths=3,5 H=2 HV=4 scale=0.3 without=g gate=none",
       {"lengths=3,5 H=2 HV=4 scale=0.3", "T=70 lengths=3,5 H=2", "T=70 H=1 HV=2", "T=64", "T=5 dtype=fp32"}},
      {"lengths=64 H=2", {"T=64 H=2", "lengths=3 H=1", "T=64 lengths=3 H=2", "lengths=64 H=1 HV=2"}},
      {"T=65 B=2", {"T=64 B=2", "T=65", "lengths=65,2"}}};
  for (const auto& [listed, others] : neighbours) {
    Entry entry{{Case::parse("simple_gla " + listed)}, "", Symptom{{"o"}}};
    for (const std::string& keys : others) entry.spared.push_back(Case::parse("simple_gla " + keys));
    write_file(scratch / "list", entry.text());
    EXPECT_TRUE(read_case_list(scratch / "list").at(0).spared == entry.spared) << entry.text();
  }
  write_file(scratch / "list", kListed + " -> o, dq, unless lengths = 3, 5 , unless T=64");
  EXPECT_THAT(read_case_list(scratch / "list").at(0).text(), EndsWith("lengths=3,5 unless T=64"));
  for (const char* record : {"unless T=3", ", unless T=3", "o unless", "o unless T=65", "o unless T",
                             "o unless Q=3", "o unless T=3 T=4"}) {
    write_file(scratch / "list", kListed + " -> " + record);
    EXPECT_THROW(read_case_list(scratch / "list"), InputError) << record;
  }
}

TEST_F(Known, AnythingWorseThanTheRecordFails) {
  cases = {"T=9"};
  const Lines list{kListed + " -> dg"};
  EXPECT_EQ(verdict({kHalvedDg}, list), Verdict::pass);
  EXPECT_EQ(verdict({kHalvedDg, scaled_past(64, "o", NAN)}, list), Verdict::fail);
  EXPECT_EQ(verdict({kHalvedDg, scaled_past(64, "dq", 0.5)}, list), Verdict::fail);
  const Report crashed = check({kHalvedDg, kCrash}, list);
  EXPECT_EQ(crashed.verdict(), Verdict::fail);
  EXPECT_THAT(crashed.notes,
              Contains(HasSubstr("known.txt:1 is known to fail with 'dg', but now fails with 'crash'")));
}

TEST_F(Known, EntriesShareOutTheFailuresOfOneCaseInEitherOrder) {
  const std::vector<Bug> bugs{kHalvedDg, scaled_past(16, "dv", 0.5)};
  const std::string dg = kListed + " -> dg", dv = "simple_gla T=17 K=2 V=2 -> dv";
  EXPECT_EQ(verdict(bugs, {dg, dv}), Verdict::pass);
  EXPECT_EQ(verdict(bugs, {dv, dg}), Verdict::pass);
}

TEST_F(Known, TheOfferedLineExcusesItsFault) {
  for (const Bug& bug : {kHalvedDg, kCrash, scaled_past(64, "o", NAN)}) {
    const Lines lines = offered(check({bug}, {}));
    ASSERT_THAT(lines, ElementsAre(StartsWith("simple_gla T=65 ")));
    EXPECT_EQ(verdict({bug}, lines), Verdict::pass) << lines[0];
  }
}

TEST_F(Known, AFaultThatStartsFaintlyNeedsItsTrueLengthAndIsExcusedByItsShrunkLine) {
  const Bug growing = [](const Call& call, auto& run) {
    const double past = static_cast<double>(call.size("T") - 64);
    if (past > 0) scale(run, "final_state", 1 + std::min(0.015 + 0.002 * past, 0.5));
  };
  cases = {"T=200", "T=9", "T=66 dtype=fp16"};
  const CaseReport found = check({growing}, {}).cases.at(0);
  ASSERT_GT(Case::parse(found.shrunk).size("T"), 65);
  EXPECT_THAT(found.needs, StartsWith("T > 64"));
  EXPECT_EQ(verdict({growing}, {found.shrunk}), Verdict::pass);
}

TEST_F(Known, ANewFaultIsNotShrunkIntoAKnownOne) {
  const Bug ragged = [](const Call& call, auto& run) {
    if (call.size("T") % 64 != 0) scale(run, "dv", NAN);
  };
  cases = {"T=256"};
  EXPECT_THAT(offered(check({ragged, scaled_past(100, "dv", NAN)}, {"simple_gla T=1 K=2 V=2"})),
              ElementsAre(StartsWith("simple_gla T=128 ")));
}

TEST_F(Known, NoShrinkExcusesNoMore) {
  plan.triage.shrink = false;
  EXPECT_EQ(verdict({kHalvedDg}, {kListed}), Verdict::pass);
  const Bug short_too = [](const Call& call, auto& run) {
    if (call.size("T") == 9) scale(run, "dg", 0);
  };
  EXPECT_EQ(verdict({kHalvedDg, short_too}, {kListed}), Verdict::fail);
}

TEST_F(Known, AnEntryOutsideThePinnedKeysKeepsItsNeeds) {
  const Bug in_any_type = [](const Call& call, auto& run) {
    if (call.tensor("q").dtype() == DType::fp16 || call.size("T") == 70) scale(run, "dv", 0);
  };
  for (const std::string dtype : {"bf16", "fp32"}) {
    plan.space.fixed = {{"dtype", dtype}};
    cases = {"T=9 dtype=" + dtype, "T=70 dtype=" + dtype};
    EXPECT_EQ(verdict({in_any_type}, {"simple_gla T=1 K=2 V=2 dtype=fp16"}), Verdict::fail) << dtype;
  }
}

TEST_F(Known, ExcusesATensorThatAnOptionCarriesTheFaultTo) {
  const Bug through_the_norm = [](const Call& call, auto& run) {
    if (call.holds("use_k_l2norm")) scaled_past(64, "dk", 0.5)(call, run);
  };
  cases = {"T=9", "T=70 use_k_l2norm=true"};
  const std::vector<Bug> bugs{scaled_past(64, "dv", 0.5), through_the_norm};
  EXPECT_EQ(verdict(bugs, {kListed}), Verdict::pass);
  EXPECT_THAT(words_offered(check(bugs, {})), ElementsAre(HasSubstr("dk dv")));
}

TEST_F(Known, AdvisesRemovalOnlyIfWhatTheEntryMayFailWithWasChecked) {
  cases = {"T=9"};
  const auto advises_removal = [&](const std::string& record) {
    const Report report = check({}, {kListed + record});
    EXPECT_EQ(report.notes.size(), plan.check.oracle ? 1 : 2);
    return report.notes.back().find("remove it") != std::string::npos;
  };
  EXPECT_TRUE(advises_removal(""));
  plan.check = {.gradients = false};
  EXPECT_FALSE(advises_removal(""));
  EXPECT_FALSE(advises_removal(" -> dg o"));
  EXPECT_TRUE(advises_removal(" -> o nonfinite"));
  plan.check = {.laws = Lines{"causality"}};
  EXPECT_FALSE(advises_removal(""));
  EXPECT_FALSE(advises_removal(" -> linearity"));
  EXPECT_TRUE(advises_removal(" -> dg"));
  plan.check = {.oracle = false};
  EXPECT_FALSE(advises_removal(" -> dg"));
}

}  // namespace
}  // namespace fla_verify
