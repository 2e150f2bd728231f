#include "verify/judge/laws/laws.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"
#include "verify/cases/keys.h"
#include "verify/judge/laws/agreement.h"
#include "verify/judge/laws/pieces.h"

namespace fla_verify {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<Case> small_cases(const Operator& op) {
  Case base = Case(op).set("dtype", "fp64").set("H", 2);
  base.set(op.wide_heads, 4);
  for (const CaseKey& key : case_keys(op)) {
    if (key.kind == CaseKey::Kind::size) base.set(key.name, 6);
  }
  Case bare = Case(base).set("B", 2).set("T", 9);
  for (const OptionalTensor& tensor : optional_tensors(op)) {
    if (tensor.input != nullptr) bare.set_present(tensor.name, false);
  }
  std::vector<Case> cases{Case(base).set("lengths", "70,0,5").set("T", 78), bare};
  if (op.offsets_span_batch) cases.push_back(Case(base).set("lengths", "5,1,2"));
  if (const InputSpec* slots = op.find_input(Role::slots)) {
    cases.push_back(Case(base).set("lengths", "4,2,3").set("pool", "padded").set_present(slots->name, true));
  }
  return cases;
}

// If the oracle broke a law, that law would accuse correct kernels.
TEST(Laws, HoldForTheOracle) {
  std::set<std::string> applied;
  for (const Operator* op : operators()) {
    for (const Case& c : small_cases(*op)) {
      const Call call = build_call(c);
      const Tensors results = evaluate_oracle(call);
      const auto run = [](const Call& other, auto...) { return evaluate_oracle(other); };
      for (const Law& law : laws()) {
        const std::optional<Tensors> restated = law.restate({call, results, RandomKey(1), run, run, run});
        if (!restated) continue;
        applied.insert(law.name);
        EXPECT_THAT(suspect_groups(call, results, *restated, Precision::fp32), IsEmpty())
            << law.name << ": " << c.line();
      }
    }
  }
  EXPECT_EQ(applied.size(), laws().size());
}

TEST(Copies, EachEqualsTheOriginal) {
  for (const Operator* op : operators()) {
    for (const Case& c : small_cases(*op)) {
      const Call call = build_call(c);
      const Tensors copy = results_of_copy(call, evaluate_oracle(repeat_call(call, 3)), 3, 2);
      Tensors original = evaluate_oracle(call);  // a weight's gradient is summed over the copies
      std::erase_if(original, [&](const auto& result) { return call.find_field(result.first)->is_shared(); });
      EXPECT_THAT(differing_results(call, original, copy), IsEmpty()) << c.line();
    }
  }
}

TEST(Agreement, NamesTheGroupAndIgnoresTokensOfNoSequence) {
  const Call call = build_call(Case::parse("based lengths=3 T=4 H=2 K=2 V=1"), false);
  const Tensors first = evaluate_oracle(call);
  Tensors second = evaluate_oracle(call);
  second["o"].set(3 * 2, 100);
  EXPECT_THAT(differing_results(call, first, second), IsEmpty());
  second["o"].set(1 * 2 + 1, 100);
  EXPECT_THAT(differing_results(call, first, second), ElementsAre("o"));
  EXPECT_THAT(suspect_groups(call, first, second, Precision::bf16), ElementsAre(1));
}

}  // namespace
}  // namespace fla_verify
