#include "verify/check/triage/shrink.h"

#include <rapidcheck/seq/Create.h>
#include <rapidcheck/seq/Operations.h>
#include <rapidcheck/shrink/Shrink.h>
#include <rapidcheck/shrinkable/Create.h>
#include <rapidcheck/shrinkable/Operations.h>

#include <algorithm>

#include "reference/tensor/chunk.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

using Kind = CaseKey::Kind;
using Cases = std::vector<Case>;

// One direction in which a case can get simpler: its next steps that way, boldest first.
using Step = std::function<Cases(const Case&)>;

// RapidCheck's bisection from `least` up to `value`, after the edges at which faults tend to start.
std::vector<int64_t> smaller(int64_t value, int64_t least) {
  std::vector<int64_t> values{least, 2, 17, 33, 65, 129, 513};
  std::erase_if(values, [&](int64_t v) { return v < least || v >= value; });
  if (value > least)
    rc::seq::forEach(rc::shrink::towards(value, least), [&](int64_t v) { values.push_back(v); });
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
  if (c.packed()) {
    steps.push_back(
        Case(c).set("lengths", "").set("index_dtype", "").set("T", std::max<int64_t>(longest_length(c), 1)));
    steps.push_back(Case(c).set("T", ""));
  }
  for (const int64_t kept : smaller(count, 1)) {
    steps.push_back(with_sequences(c, {lengths.begin(), lengths.begin() + kept}));
  }
  for (int64_t n = 0; c.packed() && count > 1 && n < count; ++n) {
    std::vector<int64_t> others = lengths;
    others.erase(others.begin() + n);
    steps.push_back(with_sequences(c, others));
  }
  return steps;
}

Cases shorter_sequences(const Case& c) {
  const std::vector<int64_t> lengths = c.lengths();
  Cases steps;
  for (const int64_t cap : smaller(longest_length(c), 1)) steps.push_back(capped_lengths(c, cap));
  for (const int64_t whole : {kUsualChunk, 2 * kUsualChunk}) steps.push_back(capped_lengths(c, whole));
  for (size_t n = 0; c.packed() && lengths.size() > 1 && n < lengths.size(); ++n) {
    for (const int64_t length : smaller(lengths[n], 1)) {
      std::vector<int64_t> changed = lengths;
      changed[n] = length;
      steps.push_back(with_sequences(c, changed));
    }
  }
  if (tail_length(c) > 1) steps.push_back(Case(c).set("T", c.size("T") - tail_length(c) + 1));
  return steps;
}

Step fewer_heads(bool few_shapes) {
  return [few_shapes](const Case& c) {
    Cases steps;
    for (const int64_t group : smaller(group_size(c), 1))
      set_heads(steps.emplace_back(c), c.size("H"), group);
    for (const int64_t heads : smaller(c.size("H"), 1))
      set_heads(steps.emplace_back(c), heads, group_size(c));
    if (few_shapes)
      std::erase_if(steps, [](const Case& step) { return step.size("H") > 2 || group_size(step) > 2; });
    return steps;
  };
}

// Towards the default, and for a list one name at a time.
Step plainer_key(const CaseKey& key) {
  return [&key](const Case& c) {
    Cases steps;
    if (c.is_default(key.name)) return steps;
    steps.push_back(without_unmet(Case(c).set(key.name, "")));
    if (key.name == "with" || key.name == "without") {
      for (const std::string& name : split(c.text(key.name), ',')) {
        steps.push_back(without_unmet(Case(c).set_present(name, key.name == "without")));
      }
    }
    if (key.name == "copies") {
      for (const int64_t copies : {65535 / c.size(c.op().wide_heads) + 1, int64_t{2}}) {
        if (copies < c.size("copies")) steps.push_back(Case(c).set("copies", copies));
      }
    }
    return steps;
  };
}

Step smaller_size(const AxisSpec& axis, bool few_shapes) {
  return [&axis, few_shapes](const Case& c) {
    Cases steps;
    const int64_t size = c.size(axis.name);
    for (const int64_t wanted : few_shapes ? std::vector<int64_t>{axis.default_size} : smaller(size, 1)) {
      const int64_t next = nearest_size(axis, wanted);
      if (next < size) steps.push_back(Case(c).set(axis.name, next));
    }
    return steps;
  };
}

std::vector<Step> steps_for(const Operator& op, bool few_shapes) {
  std::vector<Step> steps{fewer_sequences};
  if (const CaseKey* copies = find_key(op, "copies")) steps.insert(steps.begin(), plainer_key(*copies));
  if (!few_shapes) steps.push_back(fewer_heads(false));
  steps.emplace_back(shorter_sequences);
  for (const CaseKey& key : case_keys(op)) {
    if (key.kind != Kind::count && key.kind != Kind::size && key.kind != Kind::lengths)
      steps.push_back(plainer_key(key));
  }
  if (few_shapes) steps.push_back(fewer_heads(true));
  for (const AxisSpec& axis : op.sizes) {
    if (axis.option.empty()) steps.push_back(smaller_size(axis, few_shapes));
  }
  return steps;
}

}  // namespace

Case shrink(const Case& failing, const std::function<bool(const Case&)>& fails, bool few_shapes) {
  const std::vector<Step> steps = steps_for(failing.op(), few_shapes);
  Case smallest = failing;
  for (bool progress = true; progress;) {
    progress = false;
    for (const Step& step : steps) {
      const auto tree = rc::shrinkable::shrinkRecur(smallest, [&step](const Case& c) {
        Cases next = step(c);
        std::erase_if(next, [&](const Case& candidate) { return candidate == c || !candidate.valid(); });
        return rc::seq::fromContainer(std::move(next));
      });
      const auto [found, taken] = rc::shrinkable::findLocalMin(tree, fails);
      smallest = found;
      progress |= taken > 0;
    }
  }
  return smallest;
}

}  // namespace fla_verify
