
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "reference/tensor/error.h"
#include "verify/formats/files/binding_steps.h"
#include "verify/formats/files/names.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// A checkpoint's trainer has a precision, and its loss scaler a scale, and neither is the kernel's.
bool belongs_to_training(std::string_view name) {
  const std::size_t dot = name.find_last_of("./");
  const std::string owner = dot == std::string_view::npos ? "" : lowered(leaf_of(name.substr(0, dot)));
  return std::ranges::any_of(std::array{"trainer", "scaler", "optimizer", "scheduler"},
                             [&](const char* word) { return owner.ends_with(word); });
}

// The metadata keys that a name sets.
std::vector<std::string> keys_of(const Operator& op, std::string_view name) {
  const std::string leaf = lowered(leaf_of(name));
  const std::array keys = {"precision", kVersionKey, kHeadFirst, kStateVFirst, kConventionKey};
  if (contains(keys, leaf) || (leaf == kGateInKernel && op.find_input(Role::gate_rate) != nullptr))
    return {leaf};
  if (leaf == "transpose_state_layout") return {kStateVFirst};
  if (const std::optional<int32_t> index = parse_number<int32_t>(leaf);
      index && leaf != name) {  // dt_limit.1
    const auto members = option_meaning(op, name.substr(0, name.find_last_of("./")));
    if (members.size() > 1 && *index >= 0 && *index < std::ssize(members)) return {members[*index]->name};
  }
  return mapped(option_meaning(op, name), &OptionSpec::name);
}

std::string standard_text(const Operator& op, const std::string& key, const std::string& text) {
  if (const OptionSpec* option = op.find_option(key)) return canonical_option(*option, text);
  if (key == kHeadFirst || key == kStateVFirst || key == kGateInKernel)
    return canonical_option({.name = key}, text);
  if (key == kConventionKey) return Convention::parse(text).text();
  if (key != "precision") return text;
  const std::optional<Precision> precision = parse_precision(lowered(leaf_of(text)));
  return precision ? std::string(name_of(*precision)) : text;
}

// Numbers that share a name are the members of a tuple, as in dt_limit = (0.0, inf). An infinite one is
// absent.
std::string member_for(const Operator& op, const std::vector<std::string>& keys, const std::string& key,
                       std::string text) {
  const OptionSpec* option = op.find_option(key);
  if (option == nullptr || option->kind != OptionKind::real || is_none(text)) return text;
  const auto is_shared = [&](const SharedArgument& shared) { return contains(shared.options, option); };
  if (std::ranges::none_of(shared_arguments(op), is_shared)) return text;
  std::erase_if(text, [](char c) { return std::string_view("[]() ").find(c) != std::string_view::npos; });
  const std::vector<std::string> members = split(text, ',');
  if (members.size() != keys.size()) {
    throw InputError(fmt::format("{} are given together as '{}'", joined(keys, " and "), text),
                     fmt::format("that takes {} numbers.", keys.size()),
                     fmt::format("pass --set {}=VALUE for each.", key));
  }
  const std::string& member = members[std::ranges::find(keys, key) - keys.begin()];
  return is_none(member) || lowered(member).starts_with("inf") ? "" : member;
}

// The keys that a stored value sets. Only in our own files is every precision the kernel's, even a misspelt
// one: elsewhere "bf16-mixed" or "highest" is a framework's setting.
std::vector<std::string> stored_keys(const Operator& op, const Dump& dump, const std::string& name,
                                     const std::string& text) {
  std::vector<std::string> keys = keys_of(op, name);
  const bool foreign_precision = keys == std::vector<std::string>{"precision"} &&
                                 !dump.values.contains(kVersionKey) &&
                                 !parse_precision(standard_text(op, "precision", text));
  if (foreign_precision || belongs_to_training(name)) keys.clear();
  return keys;
}

Metadata stated_values(const Operator& op, const BindSettings& settings) {
  Metadata stated;
  for (const auto& [name, text] : settings.set) {
    if (name == "op") continue;
    const std::vector<std::string> keys = keys_of(op, name);
    if (keys.empty()) {
      std::vector<std::string> choices = {"op", "precision", kHeadFirst, kStateVFirst};
      for (const OptionSpec& option : op.options) choices.push_back(option.name);
      throw InputError(fmt::format("--set names '{}'", name), fmt::format("{} has no such option.", op.name),
                       suggest(name, choices));
    }
    for (const std::string& key : keys) {
      const std::string own = member_for(op, keys, key, text);
      stated[key] = is_none(own) ? "" : standard_text(op, key, own);
    }
  }
  return stated;
}

// "[0, 3, 8]" as a tensor.
std::optional<Tensor> integer_list(std::string_view text) {
  if (text.size() < 3 || !text.starts_with('[') || !text.ends_with(']')) return std::nullopt;
  std::vector<double> values;
  for (const std::string& word : split(text.substr(1, text.size() - 2), ',')) {
    const std::optional<int32_t> value = parse_number<int32_t>(trimmed(word));
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  return Tensor(DType::int64, {std::ssize(values)}, values);
}

}  // namespace

bool is_none(std::string_view text) { return text.empty() || lowered(text) == "none" || text == "null"; }

const Operator* named_operator(const Dump& dump, const BindSettings& settings) {
  if (settings.set.contains("op")) return &find_operator(trimmed(settings.set.at("op")));
  const Operator* named = nullptr;
  for (const auto& [name, text] : dump.values) {
    if (lowered(leaf_of(name)) != "op") continue;
    const Operator* op = &find_operator(trimmed(text));
    if (named != nullptr && named != op) {
      throw InputError(fmt::format("the dump names both {} and {}", named->name, op->name),
                       "a case has one operator.", "pass --op NAME.");
    }
    named = op;
  }
  return named;
}

Dump sort_scalars(const Operator& op, Dump dump) {
  std::erase_if(dump.tensors, [&](const auto& entry) {
    const auto& [name, stored] = entry;
    if (stored.shape.size() > 1 || element_count(stored.shape) != 1 || keys_of(op, name).empty())
      return false;
    dump.values[name] = fmt::format("{}", stored.load().get(0));
    return true;
  });
  std::erase_if(dump.values, [&](const auto& entry) {
    const std::optional<Tensor> list = integer_list(trimmed(entry.second));
    const InputSpec* input = op.find_input(tensor_meaning(op, entry.first).value_or(""));
    if (!list || input == nullptr || !input->is_index()) return false;
    dump.tensors[entry.first] = {.type = "int64", .shape = list->shape(), .load = [list] { return *list; }};
    return true;
  });
  return dump;
}

Metadata bind_values(const Operator& op, const Dump& dump, const BindSettings& settings,
                     std::vector<std::string>& notes) {
  const Metadata stated = stated_values(op, settings);
  Metadata metadata = stated, origins;
  std::vector<std::string> unused;
  for (const auto& [name, spaced] : dump.values) {
    const std::string text = trimmed(spaced);
    if (is_none(text) || lowered(leaf_of(name)) == "op") continue;
    const std::vector<std::string> keys = stored_keys(op, dump, name, text);
    if (keys.empty() && text == kSkipped) continue;  // it has a note already
    const bool kept = dump.case_file && keys_of(op, name).empty();
    if (kept) metadata[name] = spaced;
    if (keys.empty() && (!kept || lowered(text) == "true")) unused.push_back(name);
    for (const std::string& key : keys) {
      if (stated.contains(key)) continue;
      const std::string own = member_for(op, keys, key, text);
      if (own.empty()) continue;
      const std::string value = standard_text(op, key, own);
      if (metadata.try_emplace(key, value).first->second != value) {
        throw InputError(fmt::format("'{}' is {}, but '{}' is {}", origins[key], metadata[key], name, value),
                         fmt::format("either could be {}.", key), fmt::format("pass --set {}=VALUE.", key));
      }
      origins[key] = name;
      const bool guessed = dump.case_file ? leaf_of(name) != key : name != key;
      if (guessed) notes.push_back(fmt::format("{}={} is read from '{}'", key, value, name));
    }
  }
  if (!unused.empty()) notes.push_back(fmt::format("these values are not used: {}", quoted_list(unused)));
  std::erase_if(metadata, [](const auto& entry) { return entry.second.empty(); });
  metadata["op"] = op.name;
  return metadata;
}

}  // namespace fla_verify
