#include "verify/gradcheck/gradcheck.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"
#include "verify/gradcheck/derivatives.h"

namespace fla_verify {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Any function of a call, as an implementation of every operator.
class Kernel final : public Implementation {
 public:
  explicit Kernel(std::function<Tensors(const Call&)> evaluate) : evaluate_(std::move(evaluate)) {
    for (const Operator* op : operators()) info_.variants.push_back({op->name, ""});
  }

  const ImplementationInfo& info() override { return info_; }
  void restart() override {}

  Run run(const Call& call, const RunSettings& /*settings*/) override {
    Run run{.results = evaluate_(call), .precision = call.default_precision()};
    for (const Field& field : call.results()) {
      const auto result = run.results.find(field.name);
      if (result == run.results.end()) run.omitted.push_back(field.name);
      if (result != run.results.end()) result->second = result->second.cast(field.dtype);
    }
    return run;
  }

 private:
  std::function<Tensors(const Call&)> evaluate_;
  ImplementationInfo info_ = {.name = "test"};
};

GradientReport check(const char* line, const std::function<Tensors(const Call&)>& evaluate) {
  const Case c = Case::parse(line);
  Kernel kernel(evaluate);
  return gradcheck(kernel, c.op(), std::span(&c, 1));
}

std::set<std::string> column(const Table& table, const std::string& name) {
  const auto index = std::ranges::find(table.columns, name) - table.columns.begin();
  std::set<std::string> cells;
  for (const std::vector<std::string>& row : table.rows) cells.insert(row.at(index));
  return cells;
}

void scale(Tensor& tensor, double factor) {
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, factor * tensor.get(i));
}

TEST(Gradcheck, DrivesEachCotangentAloneAndThenAll) {
  const GradientReport report = check("path_attn lengths=9,0,3 T=14 H=1 HQ=2 K=4 V=3", evaluate_oracle);
  EXPECT_THAT(column(report.table, "kernel"), ElementsAre("test"));
  EXPECT_THAT(column(report.table, "cotangent"), ElementsAre("all", "dk_cache", "dlse", "do"));
  EXPECT_THAT(column(report.table, "gradient"), ElementsAre("dbeta", "dg", "dk", "dq", "dv", "dw"));
  EXPECT_THAT(column(report.table, "status"), ElementsAre("pass"));
  EXPECT_FALSE(column(report.table, "own").contains("-"));
  ASSERT_EQ(report.cases.size(), 4U);
  for (const CaseReport& c : report.cases) EXPECT_EQ(c.status, Status::pass) << c.name;
}

TEST(Gradcheck, ShowsWhichCotangentIsIgnored) {
  const GradientReport report = check("based T=9 K=4 V=3", [](const Call& call) {
    const Tensor* dz = call.find("dz");
    return evaluate_oracle(dz == nullptr ? call : call.with({{"dz", Tensor(dz->dtype(), dz->shape())}}));
  });
  ASSERT_EQ(report.cases.size(), 3U);
  EXPECT_EQ(report.cases[0].status, Status::pass);
  EXPECT_EQ(report.cases[1].status, Status::fail);
  EXPECT_THAT(report.cases[1].name, HasSubstr("with=dz"));
}

TEST(Gradcheck, Float64DifferencesSeeWhatBf16Hides) {
  const GradientReport report = check("based T=9 K=4 V=3", [](const Call& call) {
    Tensors results = evaluate_oracle(call);
    if (call.backward()) scale(results.at("dk"), 1.001);
    return results;
  });
  const CaseReport& first = report.cases.front();
  EXPECT_EQ(combined_status(first.tensors), Status::pass);
  ASSERT_EQ(first.findings.size(), 1U);
  EXPECT_EQ(first.findings[0].tensor, "dk");
  EXPECT_EQ(first.status, Status::fail);
}

TEST(Gradcheck, AWrongForwardWithItsOwnBackwardAgreesWithItself) {
  const GradientReport report = check(
      "based T=9 K=4 V=3", [](const Call& call) { return evaluate_oracle(call.with_option("scale", "1")); });
  EXPECT_EQ(report.cases.front().status, Status::fail);
  EXPECT_THAT(report.cases.front().findings, IsEmpty());
  EXPECT_FALSE(column(report.table, "own").contains("-"));
}

TEST(Gradcheck, TakesNoDifferencesOfAKernelThatRoundsInside) {
  const GradientReport report = check("based T=9 K=4 V=3", [](const Call& call) {
    return evaluate_chunked(call, {.kind = Rounding::Kind::nearest, .precision = Precision::fp32});
  });
  EXPECT_THAT(column(report.table, "own"), ElementsAre("-"));
  EXPECT_EQ(report.cases.front().status, Status::pass);
}

TEST(Gradcheck, StepsThatAKernelRoundsAwayAreNoFault) {
  const GradientReport report = check("gdn T=2 H=1 K=2 V=2", [](const Call& call) {
    const Tensor& beta = call.tensor("beta");
    return evaluate_oracle(call.with({{"beta", beta.cast(DType::bf16).cast(beta.dtype())}}));
  });
  for (const CaseReport& c : report.cases) EXPECT_EQ(c.status, Status::pass) << c.name;
}

TEST(Gradcheck, RoundedStepsDoNotAgreeByChance) {
  for (const char* line : {"gdn T=1 K=1 V=1 seed=3", "gdn T=20 K=4 V=4 gate=steep seed=13"}) {
    const GradientReport report = check(line, [](const Call& call) {
      const Tensor& state = call.tensor("initial_state");
      return evaluate_oracle(call.with({{"initial_state", state.cast(DType::fp32).cast(state.dtype())}}));
    });
    for (const CaseReport& c : report.cases) EXPECT_THAT(c.findings, IsEmpty()) << c.name;
  }
}

TEST(Gradcheck, AForwardAloneIsNoPass) {
  const GradientReport report =
      check("based T=9 K=4 V=3", [](const Call& call) { return evaluate_oracle(call.forward_only()); });
  for (const CaseReport& c : report.cases) EXPECT_EQ(c.status, Status::skipped);
}

TEST(Gradcheck, RefusesACaseWithoutABackward) {
  EXPECT_THROW(check("path_fwd_stage", evaluate_oracle), InputError);
  EXPECT_THROW(check("kda with=state_indices", evaluate_oracle), InputError);
}

TEST(Gradcheck, ItsCasesReachEveryInput) {
  for (const Operator* op : operators()) {
    const std::vector<Case> cases = gradient_cases(*op);
    for (const InputSpec& input : op->inputs) {
      if (input.is_index()) continue;
      EXPECT_TRUE(
          std::ranges::any_of(cases, [&](const Case& c) { return c.valid() && c.present(input.name); }))
          << op->name << " " << input.name;
    }
  }
}

TEST(Mismatch, NoticesOneWrongElementOrNaN) {
  const Call call = build_call(Case::parse("gated_oja_rule T=12 K=4 V=4 gate=huge"));
  const Probes probes = probe_oracle(call);
  Tensor dk = evaluate_oracle(call).at("dk");
  EXPECT_LE(mismatch(call, probes, "k", dk), 1e-12);
  dk.set(5, dk.get(5) + 1e-6);
  EXPECT_GT(mismatch(call, probes, "k", dk), probes.limit);
  dk.set(5, NAN);
  EXPECT_TRUE(std::isnan(mismatch(call, probes, "k", dk)));
}

}  // namespace
}  // namespace fla_verify
