#include "verify/cases/edits.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "verify/cases/keys.h"
#include "verify/cases/regimes.h"
#include "verify/cases/size_rules.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

void make_hold(Case& c, std::string_view condition) {
  const bool wanted = !condition.starts_with('!');
  const std::string_view name = condition.substr(wanted ? 0 : 1);
  const OptionSpec* option = c.op().find_option(name);
  if (option == nullptr) {
    c.set_present(name, wanted);
  } else if (option->kind == OptionKind::flag) {
    c.set(name, wanted ? "true" : "false");
  } else {
    c.set(name, wanted ? option->samples.at(0) : "");
  }
}

// Calls mend(name, need) for each unmet need, in rounds, since needs have needs of their own.
void for_unmet_needs(const Case& c, const auto& mend) {
  const auto visit = [&](const auto& specs) {
    for (const auto& spec : specs) {
      for (const Condition& need : spec.needs) {
        if (c.holds(spec.name) && !c.holds(need)) mend(spec.name, need);
      }
    }
  };
  constexpr int kRounds = 3;
  for (int round = 0; round < kRounds; ++round) {
    visit(c.op().options);
    visit(c.op().inputs);
  }
}

}  // namespace

void set_heads(Case& c, int64_t heads, int64_t group) {
  c.set("H", heads);
  if (c.op().wide_heads != "H") c.set(c.op().wide_heads, group == 1 ? "" : std::to_string(heads * group));
}

Case with_heads(Case c, int64_t heads, int64_t group) {
  set_heads(c, heads, group);
  return c;
}

int64_t group_size(const Case& c) { return c.size(c.op().wide_heads) / c.size("H"); }

void set_sequences(Case& c, const std::vector<int64_t>& lengths) {
  if (!c.packed()) {
    c.set("B", std::ssize(lengths)).set("T", lengths.front());
    return;
  }
  const int64_t tail = tail_length(c);
  c.set_lengths(lengths);
  if (tail > 0) c.set("T", c.size("T") + tail);
}

Case with_each_length(Case c, const std::function<int64_t(int64_t)>& change) {
  set_sequences(c, mapped(c.lengths(), change));
  return c;
}

Case capped_lengths(const Case& c, int64_t cap) {
  return with_each_length(c, [cap](int64_t length) { return std::min(length, cap); });
}

Case without_empty(const Case& c) {
  return with_each_length(c, [](int64_t length) { return std::max<int64_t>(length, 1); });
}

Case unpacked(Case c) {
  const int64_t longest = longest_length(c);
  return c.packed() ? c.set("lengths", "").set("T", longest) : c;
}

int64_t longest_length(const Case& c) { return std::ranges::max(c.lengths()); }

int64_t tail_length(const Case& c) {
  const std::vector<int64_t> lengths = c.lengths();
  return c.packed() ? c.size("T") - std::reduce(lengths.begin(), lengths.end()) : 0;
}

int64_t nearest_size(const AxisSpec& axis, int64_t wanted) {
  if (axis.choices.empty()) return std::clamp<int64_t>(wanted, 1, axis.largest);
  return std::ranges::min(axis.choices, {}, [&](int64_t choice) { return std::abs(choice - wanted); });
}

Case with_needs(Case c) {
  for_unmet_needs(c, [&](const std::string&, const Condition& need) { make_hold(c, need); });
  return c;
}

Case without_unmet(Case c) {
  for_unmet_needs(c, [&](const std::string& name, const Condition&) { make_hold(c, "!" + name); });
  for (const InputSpec& input : c.op().inputs) {
    if (c.lists("per_channel", input.name) && !c.present(input.name)) c.set("per_channel", "");
  }
  for (const OptionSpec& option : c.op().options) {
    if (remainder_of(c, option) != 0) c.set(option.name, "");
  }
  return c;
}

Case without_states(Case c) {
  for (const OutputSpec& output : c.op().outputs) {
    if (output.resumes.empty()) continue;
    c.set_present(output.resumes, false);
    if (!output.when.empty()) make_hold(c, "!" + output.when);
  }
  return without_unmet(c);
}

Case without_extremes(Case c) {
  for (const RegimeKey& key : regime_keys()) {
    if (find_key(c.op(), key.name) != nullptr && key.find(c.text(key.name)).extreme) c.set(key.name, "");
  }
  return c;
}

}  // namespace fla_verify
