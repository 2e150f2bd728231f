#include "fuzz/run.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/formats/files/io.h"
#include "verify/testing/fake.h"
#include "verify/testing/paths.h"

namespace fla_verify {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::spoil_token;
using ::testing::UnorderedElementsAre;
using Fake = testing::FakeImplementation;

Opener fakes(const std::function<void(Fake&)>& configure = [](Fake&) {}) {
  return [configure](int, int) {
    const auto fake = std::make_shared<Fake>();
    configure(*fake);
    return fake;
  };
}

// Two faults with one symptom: the first token is wrong in fp16, and also with grouped heads.
void two_faults(Fake& fake) {
  fake.tamper = [](const Call& call, auto&, Run& run) {
    if (call.tensor("q").dtype() == DType::fp16 || call.group_size() > 1)
      spoil_token(run.results["o"], 0, 1e3);
  };
}

FuzzPlan small_plan(int64_t cases) {
  FuzzPlan plan;
  plan.operators = {&find_operator("simple_gla")};
  plan.space.fixed = {{"K", "4"}, {"V", "4"}};
  plan.check.gradients = false;
  plan.jobs = 1;
  plan.cases = cases;
  return plan;
}

std::vector<std::string> names(const Report& report) {
  std::vector<std::string> all(report.cases.size());
  std::ranges::transform(report.cases, all.begin(), &CaseReport::name);
  return all;
}

std::vector<std::string> new_faults(const Report& report) {
  std::vector<std::string> shrunk;
  for (const CaseReport& c : report.cases) {
    if (is_failure(c.status) && !c.duplicate && !c.known) shrunk.push_back(c.shrunk);
  }
  return shrunk;
}

std::vector<Entry> known(const std::vector<std::string>& lines) {
  std::vector<Entry> entries;
  entries.reserve(lines.size());
  for (const std::string& line : lines) entries.push_back({{Case::parse(line)}, "known.txt:1"});
  return entries;
}

TEST(Fuzz, CasesDependOnTheSeedAlone) {
  FuzzPlan plan = small_plan(20);
  const Report alone = run_fuzz(fakes(), plan);
  EXPECT_EQ(alone.verdict(), Verdict::pass);
  EXPECT_EQ(alone.cases.size(), 20);

  plan.jobs = 3;
  EXPECT_EQ(names(run_fuzz(fakes(), plan)), names(alone));

  std::vector<std::string> sharded;
  for (plan.shards = 2, plan.shard = 0; plan.shard < plan.shards; ++plan.shard) {
    std::ranges::copy(names(run_fuzz(fakes(), plan)), std::back_inserter(sharded));
  }
  EXPECT_THAT(sharded, ::testing::UnorderedElementsAreArray(names(alone)));
}

TEST(Fuzz, TellsTwoFaultsApartAndGroupsTheirDuplicates) {
  const Report report = run_fuzz(fakes(two_faults), small_plan(40));
  EXPECT_THAT(new_faults(report), UnorderedElementsAre("simple_gla T=1 H=1 K=4 V=4 dtype=fp16",
                                                       "simple_gla T=1 H=1 HV=2 K=4 V=4"));
  EXPECT_GT(std::ranges::count(report.cases, true, &CaseReport::duplicate), 5);
}

TEST(Fuzz, AKnownFaultDoesNotHideANewOne) {
  FuzzPlan plan = small_plan(40);
  plan.known = known({"simple_gla T=1 K=2 V=2 dtype=fp16"});
  EXPECT_THAT(new_faults(run_fuzz(fakes(two_faults), plan)), ElementsAre("simple_gla T=1 H=1 HV=2 K=4 V=4"));

  plan.known = known({"simple_gla T=1 K=2 V=2 dtype=fp16", "simple_gla T=9 HV=3 K=2 V=2"});
  EXPECT_EQ(run_fuzz(fakes(two_faults), plan).verdict(), Verdict::pass);
}

TEST(Fuzz, ReportsAKnownFailureThatNowPasses) {
  FuzzPlan plan = small_plan(1);
  plan.known = known({"simple_gla T=1"});
  plan.check.gradients = true;
  EXPECT_THAT(run_fuzz(fakes(), plan).notes,
              Contains(HasSubstr("known.txt:1 is listed as a known failure, but now passes")));
}

TEST(Fuzz, ReplaysRememberedFailuresFirst) {
  const testing::ScratchDir scratch;
  FuzzPlan plan = small_plan(16);
  plan.memory = scratch / "memory";
  plan.stop_at_first = true;
  const std::string shrunk = new_faults(run_fuzz(fakes(two_faults), plan)).at(0);
  plan.seed = 1;
  EXPECT_EQ(run_fuzz(fakes(), plan).cases.front().name, shrunk);
}

// A kernel that is right only at the size that the run pins.
void only_size_four(const Call& call, Run& run) {
  if (call.size("K") != 4) spoil_token(run.results["o"], 0, 1e3);
}

TEST(Fuzz, KeepsPinnedKeysWhileItShrinksAndSeeksNeeds) {
  FuzzPlan plan = small_plan(8);
  plan.space.fixed.emplace_back("dtype", "fp16");
  plan.stop_at_first = true;
  const auto faulty = [](Fake& fake) {
    fake.tamper = [](const Call& call, auto&, auto& run) {
      only_size_four(call, run);
      if (call.size("T") > 8) spoil_token(run.results["o"], 0, 1e3);
    };
  };
  const CaseReport failure = run_fuzz(fakes(faulty), plan).cases.back();
  EXPECT_EQ(failure.shrunk, "simple_gla T=9 H=1 K=4 V=4 dtype=fp16");
  EXPECT_EQ(failure.needs, "T > 8; gate, keys and layout do not matter");
}

TEST(Fuzz, ReplaysRememberedFailuresWithThePinnedKeys) {
  const testing::ScratchDir scratch;
  FuzzPlan plan = small_plan(1);
  plan.memory = scratch / "memory";
  add_to_case_list(memory_file(plan.memory, "fake"),
                   {"simple_gla T=9 K=1 V=1", "simple_gla T=1 K=1 V=1 copies=65536"});
  const auto mended = [](Fake& fake) {
    fake.tamper = [](const Call& call, auto&, auto& run) { only_size_four(call, run); };
  };
  const Report report = run_fuzz(fakes(mended), plan);
  EXPECT_THAT(new_faults(report), ElementsAre());
  EXPECT_THAT(names(report), ElementsAre("simple_gla T=9 H=1 K=4 V=4", ::testing::_));
}

TEST(Fuzz, AnInterruptedRunIsNoPass) {
  FuzzPlan plan = small_plan(1000);
  size_t seen = 0;
  plan.on_case = [&](const Report& report) { seen = report.cases.size(); };
  plan.triage.interrupted = [&] { return seen > 0; };
  const Report report = run_fuzz(fakes(), plan);
  EXPECT_EQ(report.cases.size(), 8);
  EXPECT_EQ(report.verdict(), Verdict::inconclusive);
}

TEST(Check, KeepsTheEarlierCallThatAFailureNeeds) {
  const auto stale = [](Fake& fake) {
    fake.tamper = [&fake, first = DType::fp64](const Call& call, auto&, auto& run) mutable {
      if (fake.runs_since_restart == 1) first = call.tensor("q").dtype();
      if (call.tensor("q").dtype() != first) spoil_token(run.results["o"], 0, 1e3);
    };
  };
  const std::string earlier = "simple_gla T=3 H=1 K=2 V=2 dtype=fp16";
  const Report report =
      run_check(fakes(stale), {}, {Case::parse(earlier), Case::parse("simple_gla T=5 K=2 V=2")});
  EXPECT_THAT(report.cases.at(1).after, ElementsAre(earlier));
  EXPECT_EQ(report.cases.at(1).replay,
            "fla-verify check --case '" + earlier + "' --case 'simple_gla T=1 H=1 K=1 V=1'");
}

TEST(Check, DoesNotShrinkAFailureUntilItBarelyShows) {
  const auto growing = [](Fake& fake) {
    fake.tamper = [](const Call& call, auto&, auto& run) {
      spoil_token(run.results["o"], 0, 0.002 * static_cast<double>(call.size("T")));
    };
  };
  const Report found =
      run_check(fakes(growing), {}, {Case::parse("simple_gla T=400 K=1 V=1 without=do,dfinal_state")});
  const Report replayed = run_check(fakes(growing), {}, {Case::parse(found.cases.at(0).shrunk)});
  EXPECT_NE(replayed.cases.at(0).name, found.cases.at(0).name);
  EXPECT_GE(replayed.cases.at(0).worst_tensor()->ratio.value(), 3);
}

TEST(Check, SaysWhatToDoAboutATimeout) {
  const auto slow = [](Fake& fake) {
    fake.tamper = [](const Call& call, auto&, auto& run) {
      if (call.size("N") > 1000 || call.size("T") == 7) run.outcome = fla_verify::Run::Outcome::timeout;
    };
  };
  RunPlan plan;
  plan.triage.shrink = false;
  const Report report =
      run_check(fakes(slow), plan,
                {Case::parse("simple_gla T=7 K=1 V=1"), Case::parse("simple_gla T=1 K=1 V=1 copies=1001")});
  EXPECT_THAT(report.cases.at(0).fix, ::testing::EndsWith("--timeout"));
  EXPECT_THAT(report.cases.at(1).fix,
              ::testing::AllOf(HasSubstr("loops over the sequences"), HasSubstr("--set copies=1")));
}

TEST(CaseList, ReadsFilesAsPeopleSaveThemAndKeepsTheirComments) {
  const testing::ScratchDir scratch;
  write_file(scratch / "list",
             "\xEF\xBB\xBF# ours; all of them\r\n\r\n based T=1 ; based T = 2  # why\r\nkda T=3");
  add_to_case_list(scratch / "list", {Case::parse("kda T=3").line(), "gla T=4"});
  const std::vector<Entry> entries = read_case_list(scratch / "list");
  ASSERT_EQ(entries.size(), 3);
  EXPECT_EQ(entries[0].cases.size(), 2);
  EXPECT_THAT(entries[2].origin, ::testing::EndsWith("list:5"));
  EXPECT_THAT(read_text(scratch / "list"), HasSubstr("# why"));
}

TEST(CaseList, ReadsWhatAnEntryFailsWithButNotFromAComment) {
  const testing::ScratchDir scratch;
  write_file(scratch / "list",
             "kda T=2 ; kda T=3->o, dg nonfinite # why\nkda T=4 -> crash\nkda T=5 # dg -> NaN\n");
  const std::vector<Entry> entries = read_case_list(scratch / "list");
  ASSERT_EQ(entries.size(), 3);
  EXPECT_EQ(entries[0].text(), entries[0].line() + " -> dg nonfinite o");
  EXPECT_EQ(entries[1].text(), Case::parse("kda T=4").line() + " -> crash");
  EXPECT_EQ(entries[2].text(), Case::parse("kda T=5").line());
}

TEST(CaseList, NamesTheLineThatIsWrong) {
  const testing::ScratchDir scratch;
  for (const std::string wrong : {"based Q=1", "based -> dg", "based ->", "-> o", "based -> o ; based"}) {
    write_file(scratch / "list", "based\n" + wrong);
    EXPECT_THAT([&] { read_case_list(scratch / "list"); },
                ::testing::ThrowsMessage<InputError>(HasSubstr("list:2")))
        << wrong;
  }
}

}  // namespace
}  // namespace fla_verify
