#include "verify/check/checker/enlargement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/cases/distinct.h"
#include "verify/check/checker/checker.h"
#include "verify/testing/planted.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using testing::edit_tensor;
using ::testing::HasSubstr;
using testing::PlantedKernel;

const Case kCopied = Case::parse("gated_delta_rule B=5 T=6 H=7 HV=14 K=8 V=4 distinct=2");

CaseReport check(const PlantedKernel::Hook& hook, const Case& c = kCopied) {
  return check_case(*PlantedKernel::open(hook), c).front();
}

// The first element of a row of `o` or `dv`.
int64_t row_at(int64_t entry, int64_t token, int64_t head) { return ((entry * 6 + token) * 14 + head) * 4; }

TEST(Enlargement, TheKernelGetsTheTensorsOfTheLine) {
  for (const char* line :
       {"kda B=5 T=3 H=7 HV=14 K=4 V=3 distinct=2",
        "gated_delta_rule B=4 T=3 H=5 K=4 V=4 with=A_log distinct=3",
        "gla lengths=2,0,3 H=3 K=4 V=4 distinct=1",
        "simple_gla B=3 T=1 H=4 K=4 V=4 with=state_indices distinct=2",
        "path_fwd_stage B=3 T=5 H=3 K=16 V=16 distinct=2", "solve_tril B=3 T=20 H=1 distinct=2"}) {
    const Case c = Case::parse(line);
    std::optional<Call> seen;
    const auto kernel = PlantedKernel::open([&](const FlaCall& call) {
      if (!seen || (call.needs_backward != 0 && !seen->backward())) seen = read_call(call);
    });
    EXPECT_FALSE(delivery_of(c, kernel->info(), {}).enlargement.empty()) << line;
    EXPECT_EQ(check_case(*kernel, c).front().status, Status::pass) << line;
    const Call whole = build_call(c);
    for (const auto& [name, tensor] : whole.tensors()) {
      if (name == "initial_state" && whole.pooled()) continue;  // updated by then
      EXPECT_TRUE(tensor.identical(seen->tensor(name))) << line << ": " << name;
    }
  }
}

TEST(Enlargement, EnoughDistinctHeadsAreTheLineWithoutTheKey) {
  const Call plain = build_call(Case(kCopied).set(kDistinct, "")),
             all = build_call(Case(kCopied).set(kDistinct, 7));
  for (const auto& [name, tensor] : plain.tensors()) EXPECT_TRUE(tensor.identical(all.tensor(name))) << name;
}

TEST(Enlargement, OneWrongElementOfACopyIsFoundAndLocated) {
  for (const char* name : {"o", "dv"}) {
    const CaseReport report = check([&](const FlaCall& call) {
      edit_tensor(call, name, [](Tensor& x) { x.set(row_at(3, 4, 11), 50); });
    });
    EXPECT_EQ(report.status, Status::fail);
    EXPECT_THAT(report.where, HasSubstr(std::string(name) + ": sequence 3, head 11, token 4"));
  }
}

TEST(Enlargement, CopiesMayDifferByRoundingAndDoNotHideAWrongOne) {
  const auto nudge = [](Tensor& o) {
    if (o.shape()[0] == 1) return;
    for (int64_t i = row_at(2, 0, 0); i < o.size(); i += 5) o.set(i, o.get(i) * (1 + 0x1p-7));
  };
  const CaseReport honest = check([&](const FlaCall& call) {
    if (fla_tensor(&call, "do") == nullptr) edit_tensor(call, "o", nudge);
  });
  EXPECT_EQ(honest.status, Status::pass);
  EXPECT_THAT(honest.batch_dependent, ::testing::ElementsAre("o"));

  const CaseReport wrong = check([&](const FlaCall& call) {
    edit_tensor(call, "o", [&](Tensor& o) { nudge(o), o.set(row_at(2, 1, 6), 50); });
  });
  EXPECT_THAT(wrong.where, HasSubstr("o: sequence 2, head 6, token 1"));
}

TEST(Enlargement, AHeadIndexThatWrapsIsFound) {
  const auto wrap = [](Tensor& o) {
    for (int64_t i = 0; i < o.size(); ++i) o.set(i, o.get(i / 4 % 14 >= 8 ? i - 8 * 4 : i));
  };
  EXPECT_EQ(check([&](const FlaCall& call) { edit_tensor(call, "o", wrap); }).status, Status::fail);
}

TEST(Enlargement, TheLawsHoldForCopiesToo) {
  const auto wrong_in_decode = [](Tensor& o) {
    if (o.shape()[1] == 1) o.set(o.size() - 1, 50);
  };
  const CaseReport report = check([&](const FlaCall& call) { edit_tensor(call, "o", wrong_in_decode); });
  EXPECT_EQ(report.status, Status::fail);
  EXPECT_TRUE(contains(report.tensors, Status::pass, &TensorVerdict::status));
  EXPECT_FALSE(contains(report.tensors, Status::fail, &TensorVerdict::status));
}

TEST(Enlargement, EveryLawKeepsTheNumberOfHeads) {
  const CaseReport report = check([](const FlaCall& call) {
    if (fla_tensor(&call, "o")->shape[2] != 14) throw std::runtime_error("it is built for 14 heads");
  });
  EXPECT_EQ(report.status, Status::pass);
  EXPECT_THAT(report.checks, ::testing::IsSupersetOf({"far_equals_near", "grouped_equals_repeated"}));
}

TEST(Enlargement, ALineThatIsTooLargeToHoldGetsCopies) {
  const auto kernel = PlantedKernel::open([](const FlaCall&) {});
  const Case huge = Case::parse("simple_gla B=4096 T=1 H=4096 K=16 V=16");
  EXPECT_EQ(check_case(*kernel, huge, {.limits = {"B<=8"}}).front().name,
            Case(huge).set(kDistinct, 2).line());
}

TEST(Enlargement, AWriteToACopyOfAnInputIsFound) {
  const CaseReport report = check([](const FlaCall& call) {
    if (fla_tensor(&call, "do") != nullptr) edit_tensor(call, "q", [](Tensor& q) { q.set(q.size() - 1, 9); });
  });
  ASSERT_THAT(report.findings, ::testing::SizeIs(1));
  EXPECT_EQ(report.findings.front().tensor, "q");
}

}  // namespace
}  // namespace fla_verify
