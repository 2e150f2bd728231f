#include "verify/formats/files/names.h"

#include <algorithm>

#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

using Meaning = std::optional<std::string>;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return contains(words, lowered(word));
}

std::string_view parent_of(std::string_view name) {
  const std::size_t dot = name.find_last_of("./");
  return dot == std::string_view::npos ? "" : name.substr(0, dot);
}

bool answers_to(const auto& spec, std::string_view word, bool any_case) {
  const auto same = [&](const std::string& name) {
    return any_case ? lowered(name) == lowered(word) : name == word;
  };
  // A one-letter alias keeps its case: A is a matrix, and a is a raw gate.
  const auto same_alias = [&](const std::string& alias) {
    return alias.size() > 1 ? same(alias) : alias == word;
  };
  return same(spec.name) || std::ranges::any_of(spec.aliases, same_alias);
}

Meaning plain_meaning(const Operator& op, std::string_view word) {
  if (op.find_input(word) != nullptr || op.find_output(word) != nullptr) return std::string(word);
  for (const bool any_case : {false, true}) {
    for (const InputSpec& spec : op.inputs) {
      if (answers_to(spec, word, any_case)) return spec.name;
    }
    for (const OutputSpec& spec : op.outputs) {
      if (answers_to(spec, word, any_case)) return spec.name;
    }
  }
  return is_one_of(word, {"outputs", "result", "results"}) ? Meaning(op.outputs.front().name) : std::nullopt;
}

Meaning gradient_of(const Operator& op, const Meaning& tensor) {
  const bool differentiable =
      tensor && (op.find_input(*tensor) != nullptr || op.find_output(*tensor) != nullptr);
  return differentiable && op.has_backward ? Meaning("d" + *tensor) : std::nullopt;
}

Meaning word_meaning(const Operator& op, std::string_view word) {
  if (Meaning plain = plain_meaning(op, word)) return plain;
  for (const std::string_view prefix : {"grad_", "d_", "d"}) {
    if (!word.starts_with(prefix)) continue;
    if (Meaning found = gradient_of(op, plain_meaning(op, word.substr(prefix.size())))) return found;
  }
  constexpr std::string_view kSuffix = "_grad";
  if (!word.ends_with(kSuffix)) return std::nullopt;
  return gradient_of(op, plain_meaning(op, word.substr(0, word.size() - kSuffix.size())));
}

// Kernels agree on the first member of what they return, and on a state after it, but on no more.
Meaning tuple_member(const Operator& op, const Meaning& tuple, const std::string& index) {
  const std::string& first = op.outputs.front().name;
  if (tuple != first && tuple != "d" + first) return std::nullopt;
  if (index == "0") return tuple;
  const auto* state = first_where(op.outputs, [](const OutputSpec& spec) { return !spec.resumes.empty(); });
  if (index != "1" || state == nullptr) return std::nullopt;
  return tuple == first ? state->name : "d" + state->name;
}

}  // namespace

std::string leaf_of(std::string_view name) { return trimmed(name.substr(name.find_last_of("./") + 1)); }

std::optional<std::string> tensor_meaning(const Operator& op, std::string_view name) {
  const std::string leaf = leaf_of(name), outer = leaf_of(parent_of(name));
  if (leaf == "grad") return gradient_of(op, plain_meaning(op, outer));
  if (is_one_of(leaf, {"tensor", "data"})) return word_meaning(op, outer);
  if (leaf == "0" || leaf == "1") return tuple_member(op, word_meaning(op, outer), leaf);
  const Meaning meaning = word_meaning(op, leaf);
  const Meaning gradient =
      is_one_of(outer, {"grad", "grads", "gradients", "cotangents", "grad_inputs", "grad_outputs"})
          ? gradient_of(op, meaning)
          : std::nullopt;
  return gradient ? gradient : meaning;
}

std::vector<const OptionSpec*> option_meaning(const Operator& op, std::string_view name) {
  std::vector<const OptionSpec*> options;
  for (const OptionSpec& spec : op.options) {
    if (answers_to(spec, leaf_of(name), /*any_case=*/true)) options.push_back(&spec);
  }
  return options;
}

std::vector<std::string> tensor_names(const Operator& op) {
  std::vector<std::string> names = mapped(op.inputs, &InputSpec::name);
  for (const OutputSpec& spec : op.outputs) names.push_back(spec.name);
  if (!op.has_backward) return names;
  for (const OutputSpec& spec : op.outputs) {
    if (!spec.serving) names.push_back("d" + spec.name);
  }
  for (const InputSpec& spec : op.inputs) {
    if (!spec.is_index()) names.push_back("d" + spec.name);
  }
  return names;
}

std::vector<SharedArgument> shared_arguments(const Operator& op) {
  std::vector<SharedArgument> shared;
  for (const OptionSpec& option : op.options) {
    for (const std::string& alias : option.aliases) {
      const std::vector<const OptionSpec*> options = option_meaning(op, alias);
      if (options.size() > 1 && !contains(shared, options, &SharedArgument::options))
        shared.push_back({alias, options});
    }
  }
  return shared;
}

}  // namespace fla_verify
