#include "verify/cases/space.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/core/serving.h"
#include "reference/tensor/error.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/serving.h"
#include "verify/cases/size_rules.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// The fixed counts and sizes as limits, so that K=V does not move a K that is fixed.
Limits fixed_numbers(const Case& c, const Space& space) {
  std::vector<std::string> texts;
  for (const CaseKey& key : case_keys(c.op())) {
    if (key.is_shape() && key.name != "lengths" && space.fixes(key.name))
      texts.push_back(key.name + "=" + c.text(key.name));
  }
  return {c.op(), texts};
}

// Pins or limits may make a long case store a state for each token. It keeps more than one chunk.
Case with_affordable_states(const Case& c, const Space& space, const Limits& limits) {
  constexpr int64_t kMostElements = 1 << 23, kLeastCap = 70;
  if (!keeps_token_states(c) || space.fixes("T") || space.fixes("lengths")) return c;
  const int64_t state = element_count(c.shape_of(resumed_state(c.op()).axes)) / c.size("N");
  const Case shorter =
      capped_lengths(c, std::max(kMostElements / state / std::ssize(c.lengths()), kLeastCap));
  return limits.admit(shorter) ? shorter : c;
}

}  // namespace

bool Space::fixes(std::string_view key) const { return contains(fixed, key, &Keys::value_type::first); }

std::optional<Case> within(const Space& space, const Case& c) {
  const auto is_fixed_shape = [&](const CaseKey& key) { return key.is_shape() && space.fixes(key.name); };
  if (!c.valid() || (c.size("copies") > 1 && std::ranges::any_of(case_keys(c.op()), is_fixed_shape)))
    return std::nullopt;
  try {
    return with_fixed_keys(c, space);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::vector<std::string> explored_features(const Operator& op, const Space& space, const Limits& limits) {
  const Case plain(op), pinned = with_fixed_keys(plain, space);
  return filtered(serving_features(op), [&](const std::string& name) {
    const auto asks = [&](const Limit& limit) {
      const auto is_set = [&](const std::string& choice) {
        return Case(plain).set(name, choice == kDefaultChoice ? "" : choice).holds(name);
      };
      return limit.key == name &&
             (limit.relation == Limit::Relation::with ||
              (limit.relation == Limit::Relation::one_of && std::ranges::any_of(limit.choices, is_set)));
    };
    return contains(space.serving, name) || pinned.holds(name) || std::ranges::any_of(limits.all(), asks);
  });
}

bool keeps_fixed_keys(const Case& c, const Case& changed, const Space& space) {
  return std::ranges::all_of(space.fixed, [&](const auto& entry) {
    const auto& [key, value] = entry;
    if (find_key(c.op(), key) == nullptr || changed.text(key) == c.text(key)) return true;
    return with_needs(Case(c).set(key, value)).text(key) != c.text(key);
  });
}

Case with_fixed_keys(Case c, const Space& space) {
  for (const auto& [key, value] : space.usual) {
    if (find_key(c.op(), key) != nullptr && c.is_default(key)) c.set(key, value);
  }
  if (space.fixed.empty()) return c;
  if (space.fixes("T") || space.fixes("B")) c = unpacked(c);
  if (space.longest > 0) c = capped_lengths(c, space.longest);
  if (space.fixes("lengths")) c.set("T", "").set("B", "");
  const int64_t group = group_size(c);
  for (const auto& [key, value] : space.fixed) {
    if (find_key(c.op(), key) != nullptr) c.set(key, value);
  }
  const std::string& wide = c.op().wide_heads;
  if (!space.fixes(wide)) set_heads(c, c.size("H"), group);
  if (!space.fixes("H") && c.size(wide) % c.size("H") != 0) c.set("H", 1);
  for (const OptionSpec& option : c.op().options) {
    const int64_t over = remainder_of(c, option);
    if (over == 0) continue;
    if (!space.fixes(option.name)) {
      c.set(option.name, "");
    } else if (!space.fixes(option.divides)) {
      c.set(option.divides, c.size(option.divides) - over + c.size(option.name));
    }
  }
  c = space.fixes("without") ? without_unmet(c) : with_needs(c);
  c.validate();
  return c;
}

Case pinned_as_written(const Case& c, Space space) {
  space.longest = 0;
  std::erase_if(space.usual, [&](const auto& entry) { return c.gives(entry.first); });
  const Case pinned = with_fixed_keys(c, space);
  for (const CaseKey& key : case_keys(c.op())) {
    if (!c.gives(key.name) || pinned.text(key.name) == c.text(key.name)) continue;
    const auto pins = mapped(space.fixed, [](const auto& pin) { return pin.first + "=" + pin.second; });
    throw InputError(fmt::format("the case '{}' has {}={}.", c.line(), key.name, c.text(key.name)),
                     fmt::format("{} gives every case {}, so this one would not run as it is written.",
                                 space.model.empty() ? "--set" : "--model or --set", fmt::join(pins, " ")),
                     fmt::format("take {} out of the case, or leave that flag out.", key.name));
  }
  return pinned;
}

Case inside(const Case& c, const Space& space, const Limits& limits) {
  Case result = with_fixed_keys(Case(c).set("copies", ""), space);
  if (!limits.admit(result)) {
    const std::optional<Case> fitted = nearest_inside(result, limits + fixed_numbers(result, space));
    if (fitted && fitted->valid() && keeps_fixed_keys(result, *fitted, space)) result = *fitted;
  }
  result = with_affordable_states(result, space, limits);
  const Case many = with_affordable_copies(c, result, space);
  return limits.admit(many) ? many : result;
}

Case with_affordable_copies(const Case& original, Case changed, const Space& space) {
  if (original.size("copies") == 1 || space.fixes("copies")) return changed;
  const auto state_size = [](const Case& c) {
    int64_t size = 1;
    for (const AxisSpec& axis : c.op().sizes) size *= c.size(axis.name);
    return size;
  };
  const auto heads = [](const Case& c) { return c.size(c.op().wide_heads) * std::ssize(c.lengths()); };
  const int64_t state = state_size(changed);
  const bool cheap = state <= std::max(state_size(original), Space().largest_copied_state);
  changed.set("copies", "");
  if (longest_length(changed) > longest_length(original) || changed != without_states(changed))
    return changed;
  if (!cheap && state > space.largest_copied_state) return changed;

  Case many = changed;
  many.set("copies", (original.size("copies") * heads(original) - 1) / heads(changed) + 1);
  for (const OptionalTensor& tensor : optional_tensors(many.op())) {
    if (!cheap && tensor.output != nullptr) many.set_present(tensor.name, false);
  }
  return many.valid() && keeps_fixed_keys(changed, many, space) ? many : changed;
}

}  // namespace fla_verify
