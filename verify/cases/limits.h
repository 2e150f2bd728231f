// What a kernel takes, in words such as "K=64,128", "T<=1", "K%16=0", "K=V" or "without=cu_seqlens".
// docs/limits.md has the grammar.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "verify/cases/traits.h"

namespace fla_verify {

struct Limit {
  enum class Relation { one_of, none_of, below, at_most, at_least, above, with, without };

  std::string text;  // as it was written
  std::string key;   // or the feature
  Relation relation = Relation::one_of;

  // One of these three stands on the right.
  std::vector<std::string> choices;
  std::vector<int64_t> numbers;
  std::string other_key;

  int64_t modulus = 0;  // unless 0, it is the key's remainder that is compared

  bool holds(const Traits& traits) const;
  bool allows(int64_t value) const;  // true if it compares two keys
};

class Limits {
 public:
  enum class Unknown { refuse, ignore };  // what to do with a key or tensor that the operator lacks

  Limits() = default;

  // Each text has one or more limits, separated by spaces. Throws InputError.
  Limits(const Operator& op, const std::vector<std::string>& texts, Unknown unknown = Unknown::refuse);

  const std::vector<Limit>& all() const { return limits_; }
  const Limit* broken_by(const Traits& traits) const;  // the first, or null
  bool admit(const Case& c) const { return limits_.empty() || broken_by(traits_of(c)) == nullptr; }

  Limits operator+(const Limits& other) const;

 private:
  std::vector<Limit> limits_;
};

// The limits in a text, without the spaces that people put around signs.
std::vector<std::string> limit_words(std::string_view text);

// The case, changed as little as the limits require. Nothing if they admit no such case.
std::optional<Case> nearest_inside(Case c, const Limits& limits);

// How far a size or count is from the wanted one. Of two that are as far, the larger is nearer: it shows
// more.
double size_distance(int64_t size, int64_t wanted);

// Limits that admit `taken` but not `declined`, for advice.
std::string limit_between(const Case& declined, const Case& taken);

}  // namespace fla_verify
