// Reads limits and tests them. fit.cc moves a case inside them.
#include "verify/cases/limits.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "reference/tensor/error.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

using Relation = Limit::Relation;
using Names = std::vector<std::string>;

constexpr std::string_view kSigns = "<>!=%,";
constexpr const char* kExamples = "write it as in K=64,128, T<=1, K%16=0, K=V or without=cu_seqlens.";

// Longer signs come before their prefixes.
constexpr std::pair<std::string_view, Relation> kRelations[] = {
    {"<=", Relation::at_most}, {">=", Relation::at_least}, {"!=", Relation::none_of},
    {"==", Relation::one_of},  {"<", Relation::below},     {">", Relation::above},
    {"=", Relation::one_of}};

class UnknownName : public InputError {
  using InputError::InputError;
};

bool compare(int64_t left, Relation relation, const std::vector<int64_t>& right) {
  switch (relation) {
    case Relation::below:
      return left < right.front();
    case Relation::at_most:
      return left <= right.front();
    case Relation::at_least:
      return left >= right.front();
    case Relation::above:
      return left > right.front();
    default:
      return (contains(right, left)) == (relation == Relation::one_of);
  }
}

// The keys and features that an operator's limits may name.
struct Vocabulary {
  Names numbers, choices, features{offsets_input().name, kPadding, kEmptySequences, kGradients, kServing};

  explicit Vocabulary(const Operator& op) : numbers{"N", "group"} {
    using Kind = CaseKey::Kind;
    for (const CaseKey& key : case_keys(op)) {
      if (key.kind == Kind::count || key.kind == Kind::size) {
        numbers.push_back(key.name);
      } else if (!key.choices.empty() && key.name != "with" && key.name != "without") {
        choices.push_back(key.name);
      }
    }
    for (const OptionalTensor& tensor : optional_tensors(op)) features.push_back(tensor.name);
  }
};

int64_t whole_number(std::string_view text, int64_t least) {
  if (const auto value = parse_number<int64_t>(text); value >= least) return *value;
  throw InputError(fmt::format("'{}' stands where a number belongs.", text),
                   fmt::format("it must be a whole number, {} or more.", least), kExamples);
}

// Splits "K%16=0,8" into its key, modulus and relation, and leaves what follows in `choices`.
Limit split_limit(const std::string& word) {
  Limit limit{.text = word};
  const size_t sign = std::min(word.find_first_of("<>!="), word.size());
  const std::string_view left = std::string_view(word).substr(0, sign), rest = word.c_str() + sign;
  if (const auto* found = first_where(kRelations, [&](const auto& r) { return rest.starts_with(r.first); })) {
    limit.relation = found->second;
    limit.choices = split(rest.substr(found->first.size()), ',');
  }
  if (left.empty() || limit.choices.empty() || contains(limit.choices, ""))
    throw InputError("it is not complete.", "a limit is a key, a sign and a value.", kExamples);
  const size_t percent = left.find('%');
  limit.key = left.substr(0, percent);
  if (percent != std::string_view::npos) limit.modulus = whole_number(left.substr(percent + 1), 1);
  return limit;
}

void read_numbers(Limit& limit, const Vocabulary& known) {
  const Names values = std::exchange(limit.choices, {});
  const bool listed = limit.relation == Relation::one_of || limit.relation == Relation::none_of;
  if (!listed && values.size() > 1)
    throw InputError("it has several bounds.", "only = and != take a list.", kExamples);
  if (values.size() == 1 && contains(known.numbers, values.front()) && values.front() != "T") {
    limit.other_key = values.front();
    return;
  }
  if (values.size() == 1 && std::isupper(values.front().front() & 0xff) != 0) {
    throw UnknownName(fmt::format("{} cannot be compared with '{}'.", limit.key, values.front()),
                      "the right side is a number, or a size or count other than T.", kExamples);
  }
  for (const std::string& value : values) limit.numbers.push_back(whole_number(value, 0));
}

void read_choices(Limit& limit, const Operator& op) {
  for (std::string& value : limit.choices) {
    value = Case(op).set(limit.key, value == kDefaultChoice ? "" : value).text(limit.key);
    if (value.empty()) value = kDefaultChoice;
  }
}

void add_features(const Limit& list, const Operator& op, const Vocabulary& known, Limits::Unknown unknown,
                  std::vector<Limit>& limits) {
  const Relation relation = list.key == "with" ? Relation::with : Relation::without;
  for (const std::string& name : list.choices) {
    if (contains(known.features, name)) {
      limits.push_back({.text = list.key + "=" + name, .key = name, .relation = relation});
    } else if (unknown == Limits::Unknown::refuse) {
      const bool option = op.find_option(name) != nullptr;
      throw UnknownName(
          fmt::format("'{}' is not known.", name), fmt::format("{} has no such optional tensor.", op.name),
          option ? fmt::format("it is an option; write {}=default.", name) : suggest(name, known.features));
    }
  }
}

void add_limit(const std::string& word, const Operator& op, Limits::Unknown unknown,
               std::vector<Limit>& limits) {
  const Vocabulary known(op);
  Limit limit = split_limit(word);
  const bool features = limit.key == "with" || limit.key == "without";
  if (contains(known.numbers, limit.key)) {
    read_numbers(limit, known);
  } else if (!features && !contains(known.choices, limit.key)) {
    Names keys = known.numbers;
    append(keys, known.choices);
    keys.insert(keys.end(), {"with", "without"});
    throw UnknownName(fmt::format("the key '{}' is not known.", limit.key),
                      fmt::format("no limit of {} has that key.", op.name), suggest(limit.key, keys));
  } else if (limit.modulus != 0 ||
             (limit.relation != Relation::one_of && (features || limit.relation != Relation::none_of))) {
    throw InputError(fmt::format("{} is compared as a number.", limit.key),
                     fmt::format("it takes {} and a list of names.", features ? "=" : "= or !="), kExamples);
  } else if (features) {
    return add_features(limit, op, known, unknown, limits);
  } else {
    read_choices(limit, op);
  }
  limits.push_back(std::move(limit));
}

}  // namespace

bool Limit::allows(int64_t value) const {
  return numbers.empty() || compare(modulus == 0 ? value : value % modulus, relation, numbers);
}

bool Limit::holds(const Traits& traits) const {
  if (relation == Relation::with || relation == Relation::without)
    return traits.features.contains(key) == (relation == Relation::with);
  if (const auto choice = traits.choices.find(key); choice != traits.choices.end())
    return contains(choices, choice->second) == (relation == Relation::one_of);
  const auto values = traits.numbers.find(key), other = traits.numbers.find(other_key);
  return values == traits.numbers.end() || std::ranges::all_of(values->second, [&](int64_t value) {
           if (other == traits.numbers.end()) return allows(value);
           return compare(modulus == 0 ? value : value % modulus, relation, other->second);
         });
}

std::vector<std::string> limit_words(std::string_view text) {
  Names words;
  for (const std::string& word : words_of(text)) {
    const auto is_sign = [](char c) { return kSigns.find(c) != std::string_view::npos; };
    if (words.empty() || (!is_sign(words.back().back()) && !is_sign(word.front()))) words.emplace_back();
    words.back() += word;
  }
  return words;
}

Limits::Limits(const Operator& op, const std::vector<std::string>& texts, Unknown unknown) {
  for (const std::string& text : texts) {
    if (limit_words(text).empty()) throw InputError("a limit is empty.", "it says nothing.", kExamples);
    for (const std::string& word : limit_words(text)) {
      try {
        add_limit(word, op, unknown, limits_);
      } catch (const InputError& error) {
        if (unknown == Unknown::ignore && dynamic_cast<const UnknownName*>(&error) != nullptr) continue;
        throw error.within(fmt::format("the limit '{}'", word));
      }
    }
  }
}

const Limit* Limits::broken_by(const Traits& traits) const {
  return first_where(limits_, [&](const Limit& limit) { return !limit.holds(traits); });
}

Limits Limits::operator+(const Limits& other) const {
  Limits both = *this;
  append(both.limits_, other.limits_);
  return both;
}

std::string limit_between(const Case& declined, const Case& taken) {
  const Traits from = traits_of(declined), to = traits_of(taken);
  Names lost, gained, words;
  std::ranges::set_difference(from.features, to.features, std::back_inserter(lost));
  std::ranges::set_difference(to.features, from.features, std::back_inserter(gained));
  std::erase(lost, kServing);
  std::erase(gained, kServing);
  if (contains(lost, offsets_input().name)) return "without=" + offsets_input().name;
  if (!lost.empty()) return fmt::format("without={}", fmt::join(lost, ","));
  if (!gained.empty()) return fmt::format("with={}", fmt::join(gained, ","));

  if (const int64_t length = longest_length(taken); length != longest_length(declined)) {
    return length < longest_length(declined) ? fmt::format("T<={}", length)
                                             : fmt::format("T%{}=0", length % 64 == 0 ? 64 : 16);
  }
  if (group_size(taken) == 1 && group_size(declined) > 1) return taken.op().wide_heads + "=H";
  for (const auto& [key, values] : to.numbers) {
    if (key != "T" && key != "N" && key != "group" && values != from.numbers.at(key))
      words.push_back(fmt::format("{}={}", key, values.front()));
  }
  for (const auto& [key, value] : from.choices) {
    if (to.choices.contains(key) && to.choices.at(key) != value) words.push_back(key + "!=" + value);
  }
  return joined(words, " ");
}

}  // namespace fla_verify
