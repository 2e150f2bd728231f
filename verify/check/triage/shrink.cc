#include "verify/check/triage/shrink.h"

#include <rapidcheck/seq/Create.h>
#include <rapidcheck/seq/Operations.h>
#include <rapidcheck/shrink/Shrink.h>
#include <rapidcheck/shrinkable/Create.h>
#include <rapidcheck/shrinkable/Operations.h>
#include <rapidcheck/shrinkable/Transform.h>

#include "reference/tensor/chunk.h"
#include "verify/cases/distinct.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

using Cases = std::vector<Case>;

// More sequences or heads than these are a large case's, and their number is likely what matters.
constexpr int64_t kFewSequences = 48, kFewHeads = 8;

// One direction in which a case can get simpler: its next steps that way, boldest first.
using Shrinker = std::function<Cases(const Case&)>;

// RapidCheck's bisection from 1 up to `value`, after the edges at which faults tend to start.
std::vector<int64_t> smaller(int64_t value) {
  std::vector<int64_t> values =
      filtered<int64_t>({1, 2, 17, 33, 65, 129, 513}, [=](int64_t v) { return v < value; });
  if (value > 1)
    rc::seq::forEach(rc::shrink::towards<int64_t>(value, 1), [&](int64_t v) { values.push_back(v); });
  return values;
}

Case with_sequences(Case c, const std::vector<int64_t>& lengths) {
  set_sequences(c, lengths);
  return c;
}

Cases fewer_sequences(const Case& c) {
  const std::vector<int64_t> lengths = c.lengths();
  const int64_t count = std::ssize(lengths);
  Cases steps;
  if (c.packed()) steps = {without_empty(unpacked(c)).set("index_dtype", ""), Case(c).set("T", "")};
  for (const int64_t kept : smaller(count))
    steps.push_back(with_sequences(c, {lengths.begin(), lengths.begin() + kept}));
  for (int64_t n = 0; c.packed() && count > 1 && count <= kFewSequences && n < count; ++n) {
    std::vector<int64_t> others = lengths;
    others.erase(others.begin() + n);
    steps.push_back(with_sequences(c, others));
  }
  return steps;
}

Cases shorter_sequences(const Case& c) {
  const std::vector<int64_t> lengths = c.lengths();
  Cases steps;
  for (const int64_t cap : smaller(longest_length(c))) steps.push_back(capped_lengths(c, cap));
  for (const int64_t whole : {kUsualChunk, 2 * kUsualChunk}) steps.push_back(capped_lengths(c, whole));
  for (size_t n = 0;
       c.packed() && lengths.size() > 1 && lengths.size() <= kFewSequences && n < lengths.size(); ++n) {
    for (const int64_t length : smaller(lengths[n])) {
      std::vector<int64_t> changed = lengths;
      changed[n] = length;
      steps.push_back(with_sequences(c, changed));
    }
  }
  if (tail_length(c) > 1) steps.push_back(Case(c).set("T", c.size("T") - tail_length(c) + 1));
  return steps;
}

Cases fewer_heads(const Case& c) {
  Cases steps;
  for (const int64_t group : smaller(group_size(c))) steps.push_back(with_heads(c, c.size("H"), group));
  if (const int64_t wide = c.size(c.op().wide_heads); wide > kFewHeads)
    steps.push_back(with_heads(c, wide, 1));
  for (const int64_t heads : smaller(c.size("H"))) steps.push_back(with_heads(c, heads, group_size(c)));
  return steps;
}

Cases pooled_heads(const Case& c) {
  const auto is_pooled = [](const Case& step) { return step.size("H") <= 2 && group_size(step) <= 2; };
  Cases steps = filtered(fewer_heads(c), is_pooled);
  if (c.size(c.op().wide_heads) > kFewHeads) append(steps, fewer_heads(c));
  return steps;
}

// Once the oracle can afford every head, or no copy is left.
Cases without_copies(const Case& c) {
  constexpr int64_t kAffordable = 2048;  // tokens times heads
  const bool drop =
      tokens_times_heads(c) <= kAffordable || std::max(c.size("H"), c.size("B")) <= distinct_of(c);
  return drop ? Cases{Case(c).set(kDistinct, "")} : Cases();
}

// Towards the default, and for a list one name at a time.
Cases plainer_key(const std::string& key, const Case& c) {
  if (c.is_default(key)) return {};
  Cases steps{without_unmet(Case(c).set(key, ""))};
  if (key == "with" || key == "without") {
    for (const std::string& name : split(c.text(key), ','))
      steps.push_back(without_unmet(Case(c).set_present(name, key == "without")));
  }
  for (const int64_t copies : {65535 / c.size(c.op().wide_heads) + 1, int64_t{2}}) {
    if (key == "copies" && copies < c.size(key)) steps.push_back(Case(c).set(key, copies));
  }
  return steps;
}

Cases smaller_size(const AxisSpec& axis, bool few_shapes, const Case& c) {
  Cases steps;
  const int64_t size = c.size(axis.name);
  for (const int64_t wanted : few_shapes ? std::vector<int64_t>{axis.default_size} : smaller(size)) {
    if (const int64_t next = nearest_size(axis, wanted); next < size)
      steps.push_back(Case(c).set(axis.name, next));
  }
  return steps;
}

std::vector<Shrinker> steps_for(const Operator& op, bool few_shapes) {
  std::vector<Shrinker> steps{std::bind_front(plainer_key, "copies"), fewer_sequences};
  if (!few_shapes) steps.emplace_back(fewer_heads);
  steps.emplace_back(shorter_sequences);
  for (const CaseKey& key : case_keys(op)) {
    if (!key.is_shape() || key.name == "pool_slots")
      steps.emplace_back(std::bind_front(plainer_key, key.name));
  }
  if (few_shapes) steps.emplace_back(pooled_heads);
  for (const AxisSpec& axis : size_axes(op))
    steps.emplace_back(std::bind_front(smaller_size, axis, few_shapes));
  steps.emplace_back(without_copies);
  return steps;
}

}  // namespace

// Each direction is followed to its end. If any made progress, all are tried again.
rc::Shrinkable<Case> shrink_tree(const Case& c, bool few_shapes) {
  rc::Shrinkable<Case> tree = rc::shrinkable::just(c);
  for (const Shrinker& step : steps_for(c.op(), few_shapes)) {
    tree = rc::shrinkable::postShrink(tree, [step](const Case& from) {
      return rc::seq::filter(rc::seq::fromContainer(step(from)),
                             [from](const Case& to) { return to != from && to.valid(); });
    });
  }
  return rc::shrinkable::mapcat(tree, [=](const Case& end) {
    return end == c ? rc::shrinkable::just(c) : shrink_tree(end, few_shapes);
  });
}

Case shrink(const Case& failing, const std::function<bool(const Case&)>& fails, bool few_shapes) {
  return rc::shrinkable::findLocalMin(shrink_tree(failing, few_shapes), fails).first;
}

}  // namespace fla_verify
