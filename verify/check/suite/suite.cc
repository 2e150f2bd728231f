#include "verify/check/suite/suite.h"

#include <algorithm>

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

}  // namespace

std::vector<Case> suite(const Operator& op, const Space& space, const Limits& limits) {
  std::vector<Case> cases;
  for (const Obligation& obligation : obligations(op, space.extreme)) {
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
