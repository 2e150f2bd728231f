#include "fuzz/campaign/merge.h"

#include <gmock/gmock.h>

#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;

NamedReport shard(int index, int count = 3) {
  Report report{.command = "fuzz", .implementation = "cpu", .operators = {"based"}};
  report.settings = {{"seed", "1"}, {"shard", std::to_string(index) + "/" + std::to_string(count)}};
  report.cases.push_back({.name = "based T=" + std::to_string(60 + 4 * index),
                          .op = "based",
                          .status = Status::pass,
                          .index = 8L * index});
  return {"part" + std::to_string(index), report};
}

NamedReport failing(NamedReport part, const std::string& signature, const std::string& shrunk) {
  CaseReport& c = part.report.cases.back();
  c.status = Status::fail;
  c.signature = signature;
  c.shrunk = shrunk;
  return part;
}

void expect_refused(std::vector<NamedReport> parts, const std::string& reason) {
  const Report merged = merge_reports(std::move(parts));
  EXPECT_EQ(merged.exit_code(), 3) << reason;
  EXPECT_THAT(merged.incomplete, HasSubstr(reason));
}

TEST(Merge, JoinsShardsInTheOrderOfOneProcess) {
  const Report merged = merge_reports({shard(2), shard(0), shard(1)});
  EXPECT_EQ(merged.verdict(), Verdict::pass);
  ASSERT_EQ(merged.cases.size(), 3);
  EXPECT_EQ(merged.cases[1].index, 8);
  EXPECT_EQ(merged.coverage.at("based").features.at("T=one chunk"), 2);
  EXPECT_EQ(merged.coverage.at("based").features.at("T=ragged chunks"), 1);
}

TEST(Merge, KeepsTheFaultsOfTwoConfigurationsApart) {
  std::vector<NamedReport> parts;
  for (const char* configuration : {"scan: BK=32", "scan: BK=64", "scan: BK=64"}) {
    const int index = static_cast<int>(parts.size());
    parts.push_back(failing(shard(index), "fault " + std::to_string(index), "based T=2"));
    parts.back().report.cases.back().configuration = configuration;
  }
  const Report merged = merge_reports(parts);
  EXPECT_FALSE(merged.cases[1].duplicate);
  EXPECT_TRUE(merged.cases[2].duplicate);
}

TEST(Merge, RefusesToPassAnythingButEveryShardOnce) {
  expect_refused({shard(0), shard(2)}, "shard 1/3 is missing");
  expect_refused({shard(0, 2'000'000'000)}, "1,999,999,993 more");
  expect_refused({shard(0), shard(1), shard(1), shard(2)}, "given twice");
  expect_refused({shard(0), shard(1), shard(2, 4)}, "shard count");
  const std::pair<void (*)(Report&), const char*> changes[] = {
      {[](Report& r) { r.settings["seed"] = "2"; }, "its seed is '2'"},
      {[](Report& r) { r.settings["dtype"] = "fp16"; }, "its dtype"},
      {[](Report& r) { r.settings.erase("shard"); }, "shard count"},
      {[](Report& r) { r.implementation = "cuda"; }, "its implementation"},
      {[](Report& r) { r.operators.emplace_back("based"); }, "its operators"},
      {[](Report& r) { r.environment["fla-verify"] = "9"; }, "its fla-verify"},
      {[](Report& r) { r.incomplete = "interrupted"; }, "part2 is incomplete"}};
  for (const auto& [change, reason] : changes) {
    NamedReport last = shard(2);
    change(last.report);
    expect_refused({shard(0), shard(1), last}, reason);
  }
}

TEST(Merge, KeepsAFailureWhenShardsAreMissing) {
  EXPECT_EQ(merge_reports({failing(shard(1), "a", "")}).exit_code(), 1);
}

TEST(Merge, CountsAFaultOnceByItsSignatureOrItsShrunkCase) {
  const Report merged =
      merge_reports({failing(shard(0, 4), "a", "based T=1"), failing(shard(1, 4), "a", "based T=2"),
                     failing(shard(2, 4), "b", "based T=2"), failing(shard(3, 4), "c", "based T=3")});
  std::string faults;
  for (const CaseReport& c : merged.cases) faults += c.signature + (c.duplicate ? "'" : "");
  EXPECT_EQ(faults, "aa'a'c");
}

TEST(Merge, RefusesReportsOfOtherCommands) {
  NamedReport bench = shard(0);
  bench.report.command = "bench";
  EXPECT_THROW(merge_reports({bench}), InputError);
}

}  // namespace
}  // namespace fla_verify
