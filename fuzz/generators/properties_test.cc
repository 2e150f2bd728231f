// What must hold for every case that the fuzzer can draw. RapidCheck shrinks a counterexample to a short case
// line.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <random>

#include "fuzz/generators/generate.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/check/triage/case_list.h"
#include "verify/check/triage/shrink.h"
#include "verify/formats/files/io.h"
#include "verify/testing/paths.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {

void showValue(const Case& c, std::ostream& out) { out << c.line(); }

namespace {

using Words = std::vector<std::string>;

rc::Gen<Case> any_case(const Operator& op) {
  const auto strata = rc::gen::element(Stratum::one_chunk, Stratum::few_chunks, Stratum::long_sequence,
                                       Stratum::largest_size, Stratum::many_copies);
  return rc::gen::mapcat(strata, [&op](Stratum stratum) { return cases_of(op, {.extreme = true}, stratum); });
}

rc::Gen<Case> any_case() {
  return rc::gen::mapcat(rc::gen::elementOf(operators()), [](const Operator* op) { return any_case(*op); });
}

// At most one of each group, so that some case of the gated delta rule lies inside them.
Limits any_limits(const Operator& op) {
  const std::vector<Words> groups{{"K=64,128", "K%16=0", "K=V", "K<V", "V<=32"},
                                  {"T<=1", "T%64=0", "T>100", "N<=2", "B=1"},
                                  {"HV=H", "HV=32", "H>2", "group=2"},
                                  {"dtype=fp16", "dtype!=bf16", "layout=dense", "scale=default"},
                                  {"without=cu_seqlens", "with=cu_seqlens", "without=g", "with=A_log"}};
  Words chosen;
  for (const Words& group : groups) {
    if (*rc::gen::arbitrary<bool>()) chosen.push_back(*rc::gen::elementOf(group));
  }
  return {op, chosen};
}

RC_GTEST_PROP(AnyCase, ReadsBackFromItsLineWithTheKeysInAnyOrder, (unsigned order)) {
  const Case c = *any_case();
  Words words = words_of(c.line());
  std::shuffle(words.begin() + 1, words.end(), std::minstd_rand(order));
  RC_ASSERT(Case::parse(joined(words, " ")).line() == c.line());
}

RC_GTEST_PROP(AnyCase, KeepsItsShapesTypesAndOptionsInItsNeighbours, ()) {
  const Case c = *any_case();
  const Case neighbour = *rc::gen::noShrink(neighbours_of(c, {}));
  for (const CaseKey& key : case_keys(c.op())) {
    const bool kept = key.is_shape() || key.name == "dtype" || key.kind == CaseKey::Kind::option;
    if (kept) RC_ASSERT(neighbour.text(key.name) == c.text(key.name));
  }
}

RC_GTEST_PROP(AnyCase, ReadsBackFromAKnownListAsOneThatAnotherSpares, ()) {
  const Case listed = *any_case(), spared = *any_case(listed.op());
  RC_PRE(listed != spared);
  const testing::ScratchDir scratch;
  write_file(scratch / "list", Entry{{listed}, "", Symptom{{"crash"}}, {spared}}.text());
  const Entry read = read_case_list(scratch / "list").at(0);
  RC_ASSERT(read.cases.at(0) == listed);
  RC_ASSERT(read.spared.at(0) == spared);
}

RC_GTEST_PROP(AnyLimits, MoveACaseInsideAndLeaveItThere, ()) {
  const Case c = *any_case(find_operator("gdn"));
  const Limits limits = any_limits(c.op());
  const Case moved = inside(c, {}, limits);
  RC_ASSERT(moved.valid());
  RC_ASSERT(limits.admit(moved));
  RC_ASSERT(nearest_inside(moved, limits).value() == moved);
}

RC_GTEST_PROP(AnyLimits, NeverMoveAPinnedKey, ()) {
  const Case c = *any_case(find_operator("gdn"));
  const Space::Keys pins{{"K", "24"}, {"T", "5"}, {"H", "3"}, {"HV", "6"}, {"dtype", "fp32"}};
  const auto pin = *rc::gen::elementOf(pins);
  RC_ASSERT(inside(c, {.fixed = {pin}}, any_limits(c.op())).text(pin.first) == pin.second);
}

RC_GTEST_PROP(AnyLimits, SayTheSameOfACallAsOfItsCase, ()) {
  const Case c = *cases_of(find_operator("gdn"), {}, Stratum::one_chunk);
  const Limits limits = any_limits(c.op());
  RC_ASSERT((limits.broken_by(traits_of(build_call(c, false), c.layout())) == nullptr) == limits.admit(c));
}

RC_GTEST_PROP(Shrinking, FindsTheExactLengthOfAFaultAndDropsAllElse, ()) {
  const Case c = *rc::gen::noShrink(any_case());
  RC_PRE(longest_length(c) > 0);
  const int64_t least = *rc::gen::inRange<int64_t>(1, longest_length(c) + 1);
  const Case shrunk = shrink(c, [&](const Case& tried) {
    RC_ASSERT(tried.valid());
    return longest_length(tried) >= least;
  });
  Case plain(c.op());
  for (const AxisSpec& axis : size_axes(c.op())) plain.set(axis.name, nearest_size(axis, 1));
  RC_ASSERT(shrunk == plain.set("T", least));
}

}  // namespace
}  // namespace fla_verify
