#include "verify/check/suite/suite.h"

#include <algorithm>
#include <functional>

#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/check/suite/obligations.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int64_t kLargestListedSize = 512;

// The head sizes and types that a limit lists: the kernel says that it has code for each.
std::vector<std::string> listed_values(const Operator& op, const Limit& limit) {
  const CaseKey* key = find_key(op, limit.key);
  if (key == nullptr || limit.relation != Limit::Relation::one_of || limit.modulus != 0) return {};
  if (key->kind == CaseKey::Kind::type) return limit.choices;
  std::vector<std::string> values;
  for (const int64_t size : limit.numbers) {
    if (key->kind == CaseKey::Kind::size && size > 0 && size <= kLargestListedSize)
      values.push_back(std::to_string(size));
  }
  return values;
}

// The example with the commonest heads and head sizes, where its obligations do not speak of them, so that
// most cases share compiled code. One head is kept for the shortest, since Triton treats a size of 1 apart.
Case with_common_shape(const Case& example, const std::vector<Obligation>& all) {
  const auto serves = [&](const Case& c) {
    const Traits traits = traits_of(c, true);
    return c.valid() && std::ranges::all_of(all, [&](const Obligation& obligation) {
             return obligation.example != example || obligation.what.empty() || obligation.is_met_by(traits);
           });
  };
  if (example.gives("seed") || example.size("copies") > 1) return example;
  Case common = example;
  const Case two_heads = with_heads(example, 2, 1);
  if (group_size(example) == 1 && longest_length(example) > 2 && serves(two_heads)) common = two_heads;

  Case usual = common;
  for (const AxisSpec& axis : size_axes(example.op())) {
    if (example.size(axis.name) == axis.default_size / 2) usual.set(axis.name, "");
  }
  return serves(usual) ? usual : common;
}

}  // namespace

std::vector<Case> suite(const Operator& op, const Space& space, const Limits& limits) {
  std::vector<Case> cases;
  const std::vector<Obligation>& all = obligations(op, space.extreme);

  // Serving cases are short, so a run that stops at its first failure meets them before the long ones.
  std::vector<Obligation> ordered = all;
  std::stable_partition(ordered.begin() + 1, ordered.end(), std::mem_fn(&Obligation::serving));
  for (Obligation& obligation : ordered) {
    if (space.few_shapes) obligation.example = with_common_shape(obligation.example, all);
    if (const std::optional<Case> c = example_inside(obligation, space, limits)) add_new(cases, *c);
  }

  for (const Limit& limit : limits.all()) {
    for (const std::string& value : listed_values(op, limit)) {
      if (std::ranges::any_of(cases, [&](const Case& c) { return c.text(limit.key) == value; })) continue;
      add_new(cases, inside(case_from(op, "T=70 H=2 gate=weak"), space,
                            limits + Limits(op, {limit.key + "=" + value})));
    }
  }
  return cases;
}

}  // namespace fla_verify
