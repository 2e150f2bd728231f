// Reads case lines, and brings each value to its standard spelling.
#include <fmt/format.h>

#include <limits>
#include <set>

#include "reference/tensor/error.h"
#include "verify/cases/case.h"
#include "verify/cases/keys.h"
#include "verify/cases/size_rules.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

using Kind = CaseKey::Kind;

std::string whole_number(const CaseKey& key, std::string_view text, uint64_t least, uint64_t most) {
  if (const auto value = parse_number<uint64_t>(text); value >= least && value <= most)
    return std::to_string(*value);
  throw InputError(
      fmt::format("{} has the value '{}'.", key.name, text),
      fmt::format("{} takes whole numbers from {} to {}.", key.name, least, most),
      fmt::format("write it as in {}={}.", key.name, key.kind == Kind::lengths ? "1,0,70" : "16"));
}

std::string one_of(const CaseKey& key, std::string_view text, const std::vector<std::string>& choices) {
  if (contains(choices, text)) return std::string(text);
  throw InputError(fmt::format("{} has the value '{}'.", key.name, text),
                   fmt::format("that is not a choice for {} ({}).", key.name, key.summary),
                   suggest(text, choices));
}

// `with` and `without` take any optional tensor, and keep those for which they change something.
std::string tensor_list(const Operator& op, const CaseKey& key, std::string_view text) {
  const auto allowed =
      key.name == "per_channel" ? key.choices : mapped(optional_tensors(op), &OptionalTensor::name);
  const std::vector<std::string> given = split(text, ',');
  for (const std::string& name : given) one_of(key, name, allowed);
  return joined(filtered(key.choices, [&](const std::string& name) { return contains(given, name); }), ",");
}

std::string canonical(const Operator& op, const CaseKey& key, std::string_view text) {
  switch (key.kind) {
    case Kind::count:
      return whole_number(key, text, key.name == "T" ? 0 : 1, kLargestCount);
    case Kind::size:
      return whole_number(key, text, 1, largest_size(*find_in(op.sizes, key.name, &AxisSpec::name)));
    case Kind::seed:
      return whole_number(key, text, 0, std::numeric_limits<uint64_t>::max());
    case Kind::lengths:
      return joined(
          mapped(split(text, ','), [&](auto& part) { return whole_number(key, part, 0, kLargestCount); }),
          ",");
    case Kind::type: {
      const std::optional<DType> dtype = parse_dtype(text);
      return one_of(key, dtype ? name_of(*dtype) : text, key.choices);
    }
    case Kind::option:
      return canonical_option(*op.find_option(key.name), text);
    case Kind::tensors:
      return tensor_list(op, key, text);
    default:
      return one_of(key, text, key.choices);
  }
}

}  // namespace

InputError unknown_key(const Operator& op, std::string_view name) {
  const std::vector<std::string> names = mapped(case_keys(op), &CaseKey::name);
  const InputSpec* input = op.find_input(name);
  return {fmt::format("the key '{}' is not known.", name),
          fmt::format("{} has no such key; `fla-verify list {}` explains those it has.", op.name, op.name),
          input != nullptr && input->role == Role::offsets ? "give the lengths, as in lengths=3,5."
                                                           : suggest(name, names)};
}

Case& Case::set(std::string_view key, std::string_view value) {
  const CaseKey* spec = find_key(*op_, key);
  if (spec == nullptr && is_shape_key(key)) return *this;
  if (spec == nullptr) throw unknown_key(*op_, key);
  std::string text = value.empty() ? "" : canonical(*op_, *spec, value);
  if (text.empty()) {
    values_.erase(spec->name);
  } else {
    values_[spec->name] = std::move(text);
  }
  return *this;
}

Case Case::parse(std::string_view line) {
  constexpr size_t kQuoted = 120;
  const std::string example = "write it as in 'gated_oja_rule T=65 H=2 dtype=fp16'.";
  const std::vector<std::string> words = words_of(line);
  try {
    if (words.empty() || words[0].find('=') != std::string::npos) {
      throw InputError("no operator is named.", "a case line starts with its operator.", example);
    }
    Case parsed(find_operator(words[0]));
    std::set<std::string> seen;
    for (auto word = words.begin() + 1; word != words.end(); ++word) {
      const std::vector<std::string> parts = split(*word, '=');
      if (parts.size() != 2 || parts[1].empty()) {
        throw InputError(fmt::format("'{}' is not KEY=VALUE.", *word),
                         "the operator is followed by such pairs.", example);
      }
      if (!seen.insert(parts[0]).second) {
        throw InputError(fmt::format("{} is given twice.", parts[0]), "a key has one value.",
                         "keep one of them; lists take commas, as in without=beta,initial_state.");
      }
      if (find_key(parsed.op(), parts[0]) == nullptr) throw unknown_key(parsed.op(), parts[0]);
      parsed.set(parts[0], parts[1]);
    }
    parsed.validate();
    return parsed;
  } catch (const InputError& error) {
    throw error.within(
        fmt::format("case '{}{}'", line.substr(0, kQuoted), line.size() > kQuoted ? "..." : ""));
  }
}

}  // namespace fla_verify
