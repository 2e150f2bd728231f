// Moves a case inside limits, keeping what it can of what makes the case revealing.
#include <algorithm>
#include <cmath>
#include <limits>

#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/limits.h"
#include "verify/cases/serving.h"
#include "verify/cases/size_rules.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using Relation = Limit::Relation;
using Numbers = std::vector<int64_t>;

constexpr int64_t kLongestFitted = 1 << 16, kMostHeads = 256, kLargestGroup = 64;

bool allowed(const Limits& limits, std::string_view key, int64_t value) {
  return std::ranges::all_of(limits.all(), [&](const Limit& l) { return l.key != key || l.allows(value); });
}

// It leans upwards, since a larger case shows more. Without any allowed value it returns `wanted`.
int64_t nearest(const Limits& limits, std::string_view key, int64_t wanted) {
  // Past the largest number that the limits name, what they allow repeats with their moduli.
  int64_t last = wanted, period = 1;
  for (const Limit& limit : limits.all()) {
    if (limit.key != key || limit.numbers.empty()) continue;
    last = std::max(last, std::min(std::ranges::max(limit.numbers), kLongestFitted));
    period = std::min(period * std::clamp<int64_t>(limit.modulus, 1, kLongestFitted), kLongestFitted);
  }
  last += period;
  int64_t up = wanted, down = wanted;
  while (up <= last && !allowed(limits, key, up)) ++up;
  while (down > 0 && !allowed(limits, key, down)) --down;
  if (up > last) return down > 0 ? down : wanted;
  return down > 0 && up * down > 4 * wanted * wanted ? down : up;
}

// `part` has only some numbers, and the limits on the rest are passed over.
bool holds_for(const Limits& limits, const Traits& part) {
  return std::ranges::all_of(limits.all(),
                             [&](const Limit& l) { return !part.numbers.contains(l.key) || l.holds(part); });
}

void set_feature(Case& c, const std::string& name, bool present) {
  std::vector<int64_t> lengths = c.lengths();
  if (name == offsets_input().name) {
    c = present ? c.set_lengths(lengths) : unpacked(c);
  } else if (name == kPadding) {
    c.set_lengths(lengths);
    if (present) c.set("T", c.size("T") + 1);
  } else if (name == kEmptySequences && present) {
    if (!c.packed()) c.set_lengths(lengths);
    lengths.push_back(0);
    set_sequences(c, lengths);
  } else if (name == kEmptySequences) {
    c = without_empty(c);
  } else if (name == kServing) {
    if (!present) c = with_serving_only(c, {});
  } else if (name != kGradients) {
    c.set_present(name, present);

    // A raw gate takes its regime from its bias. Without one it is steep, and hides every fault of the state.
    const InputSpec *rate = c.op().find_input(Role::gate_rate), *bias = c.op().find_input(Role::gate_bias);
    if (present && rate != nullptr && rate->name == name && bias != nullptr) c.set_present(bias->name, true);
  }
}

// The default if it is allowed. The main type stays as near as it can: fp32 becomes fp16 sooner than bf16.
void set_choice(Case& c, const std::string& name, const Limits& limits) {
  std::vector<std::string> choices = find_key(c.op(), name)->choices;
  const auto own = std::ranges::find(choices, c.text(name)) - choices.begin();
  std::reverse(choices.begin(), choices.begin() + own);
  choices.insert(name == "dtype" ? choices.end() : choices.begin(), kDefaultChoice);
  for (const Limit& limit : limits.all()) {
    if (limit.key == name) append(choices, limit.choices);
  }
  for (const std::string& choice : choices) {
    c.set(name, choice == kDefaultChoice ? "" : choice);
    const Traits traits = traits_of(c);
    if (std::ranges::all_of(limits.all(), [&](const Limit& l) { return l.key != name || l.holds(traits); }))
      return;
  }
}

void set_features_and_choices(Case& c, const Limits& limits) {
  for (const Limit& limit : limits.all()) {
    if (limit.holds(traits_of(c))) continue;
    if (!limit.choices.empty()) set_choice(c, limit.key, limits);
    if (limit.relation == Relation::with || limit.relation == Relation::without)
      set_feature(c, limit.key, limit.relation == Relation::with);
  }
}

void fit_sizes(Case& c, const Limits& limits) {
  const std::vector<std::string> axes = mapped(size_axes(c.op()), &AxisSpec::name);
  Numbers seeds{16, 32, 64, 128, 256}, sizes;
  for (const std::string& axis : axes) seeds.insert(seeds.begin(), c.size(axis));
  for (const AxisSpec& axis : size_axes(c.op())) {
    for (const int64_t seed : seeds)
      sizes.push_back(std::min(nearest(limits, axis.name, seed), largest_size(axis)));
  }

  // Every combination of those sizes, as the digits of a number.
  const Case wanted = c;
  double least = std::numeric_limits<double>::infinity();
  const auto combinations = static_cast<size_t>(std::pow(sizes.size(), axes.size()));
  for (size_t combination = 0; combination < combinations; ++combination) {
    Traits part;
    double cost = 0;
    for (size_t a = 0, rest = combination; a < axes.size(); ++a, rest /= sizes.size()) {
      part.numbers[axes[a]] = {sizes[rest % sizes.size()]};
      cost += size_distance(sizes[rest % sizes.size()], wanted.size(axes[a]));
    }
    if (cost >= least || !holds_for(limits, part)) continue;
    least = cost;
    for (const auto& [axis, size] : part.numbers) c.set(axis, size.front());
  }
}

// To lose several heads, or their grouping, costs more than any change of their number.
void fit_heads(Case& c, const Limits& limits) {
  constexpr double kLoss = 10;
  const int64_t heads = c.size("H"), group = group_size(c);
  const std::string& wide = c.op().wide_heads;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t g = 1; g <= (wide == "H" ? 1 : std::max(group, kLargestGroup)); ++g) {
    for (int64_t h = 1; h <= std::max(heads, kMostHeads); ++h) {
      const double cost = size_distance(h, heads) + size_distance(g, group) +
                          (h == 1 && heads > 1 ? kLoss : 0) + (g == 1 && group > 1 ? kLoss : 0);
      if (cost >= least || !allowed(limits, "H", h) || !allowed(limits, wide, h * g)) continue;
      if (!holds_for(limits, {.numbers = {{"H", {h}}, {wide, {h * g}}, {"group", {g}}}})) continue;
      least = cost;
      set_heads(c, h, g);
    }
  }
}

void fit_sequences(Case& c, const Limits& limits) {
  Numbers lengths = c.lengths();
  const int64_t count = nearest(limits, "N", std::ssize(lengths));
  if (count < std::ssize(lengths)) std::ranges::sort(lengths, std::greater());
  lengths.resize(c.packed() ? count : nearest(limits, "B", count), Numbers::value_type{lengths.back()});
  for (int64_t& length : lengths) length = nearest(limits, "T", length);
  set_sequences(c, lengths);
  if (c.packed() && !allowed(limits, "B", 1)) fit_sequences(c = unpacked(c), limits);
}

}  // namespace

double size_distance(int64_t size, int64_t wanted) {
  constexpr double kShrinking = 1.1;
  const double growth = std::log(static_cast<double>(size) / static_cast<double>(wanted));
  return std::max(growth, -kShrinking * growth);
}

std::optional<Case> nearest_inside(Case c, const Limits& limits) {
  if (limits.admit(c)) return c;

  // First goes what needs something forbidden; then comes what the required tensors and options need.
  set_features_and_choices(c, limits);
  c = without_unmet(c);
  set_features_and_choices(c, limits);
  c = with_needs(c);
  set_features_and_choices(c, limits);

  fit_sizes(c, limits);
  fit_heads(c, limits);
  fit_sequences(c, limits);
  if (!limits.admit(c)) return std::nullopt;
  return c;
}

}  // namespace fla_verify
