#include "verify/cases/keys.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "reference/core/serving.h"
#include "reference/tensor/error.h"
#include "verify/cases/distinct.h"
#include "verify/cases/layout.h"
#include "verify/cases/regimes.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using Kind = CaseKey::Kind;

void add_choice(std::vector<CaseKey>& keys, std::string name, Kind kind, std::string summary,
                const std::vector<std::string>& choices) {
  keys.push_back({std::move(name), kind, std::move(summary), choices.front(), choices});
}

void add_shape_keys(std::vector<CaseKey>& keys, const Operator& op) {
  if (op.has_axis("B")) keys.push_back({"B", Kind::count, "batch entries", "1"});
  if (op.has_axis("T"))
    keys.push_back({"T", Kind::count, "tokens; with `lengths`, their sum unless given", "128"});
  if (op.find_input(Role::offsets) != nullptr)
    keys.push_back({"lengths", Kind::lengths, "packs sequences of these lengths, such as 1,0,70"});
  if (op.has_axis("H")) keys.push_back({"H", Kind::count, "heads", "1"});
  if (op.wide_heads != "H")
    keys.push_back({op.wide_heads, Kind::count, "wide heads: a multiple of H, H by default"});
  for (const AxisSpec& axis : size_axes(op))
    keys.push_back({axis.name, Kind::size, axis.summary, std::to_string(axis.default_size)});
}

void add_type_keys(std::vector<CaseKey>& keys, const Operator& op) {
  add_choice(keys, "dtype", Kind::type, "the main inputs' type", {"bf16", "fp16", "fp32", "fp64"});
  for (const TypeKey& key : op.type_keys) {
    const auto users = filtered(op.inputs, [&](const InputSpec& input) { return input.type == key.name; });
    add_choice(keys, key.name, Kind::type, "the type of " + joined(mapped(users, &InputSpec::name), ", "),
               key.choices);
  }
  if (std::ranges::any_of(op.inputs, &InputSpec::is_index))
    add_choice(keys, "index_dtype", Kind::type, "the type of offsets and slot indices", {"int32", "int64"});
}

void add_tensor_keys(std::vector<CaseKey>& keys, const Operator& op) {
  CaseKey with{"with", Kind::tensors, "optional tensors to add"};
  CaseKey without{"without", Kind::tensors, "optional tensors to leave out"};
  CaseKey per_channel{"per_channel", Kind::tensors, "inputs that get a value for each channel"};
  for (const OptionalTensor& tensor : optional_tensors(op)) {
    (tensor.usual ? without : with).choices.push_back(tensor.name);
  }
  for (const InputSpec& input : op.inputs) {
    if (!input.channel_axis.empty()) per_channel.choices.push_back(input.name);
  }
  if (!with.choices.empty() || !without.choices.empty()) keys.insert(keys.end(), {with, without});
  if (!per_channel.choices.empty()) keys.push_back(per_channel);
}

void add_pool_keys(std::vector<CaseKey>& keys, const Operator& op) {
  add_choice(keys, "pool", Kind::choice,
             "a state pool's slots: shuffled, or with every third sequence padding", {"shuffled", "padded"});
  keys.push_back(
      {"pool_slots", Kind::count, "the least number of slots in a state pool; the last is then in use", "1"});
  if (!contains(serving_features(op), kAcceptedTokens)) return;
  keys.push_back({"accepted",
                  Kind::choice,
                  "num_accepted_tokens: at least 1, or 0 for every second sequence",
                  "some",
                  {"some", "none"},
                  true});
  keys.push_back({"checkpoint_align",
                  Kind::choice,
                  "checkpoint_offsets are multiples of this",
                  "64",
                  {"64", "16", "1"},
                  true});
}

bool applies(const RegimeKey& key, const Operator& op) {
  if (key.roles.empty()) return op.has_backward;
  return std::ranges::any_of(key.roles, [&](Role role) {
    return op.find_input(role) != nullptr || contains(op.derived_from, role);
  });
}

std::vector<CaseKey> make_keys(const Operator& op) {
  std::vector<CaseKey> keys;
  add_shape_keys(keys, op);
  add_type_keys(keys, op);
  for (const OptionSpec& option : op.options) {
    std::vector<std::string> samples = option.samples;
    if (option.kind == OptionKind::flag) samples = {option.default_text == "true" ? "false" : "true"};
    keys.push_back({option.name, Kind::option, option.summary, option.default_text, samples, option.serving});
  }
  add_tensor_keys(keys, op);
  for (const RegimeKey& key : regime_keys()) {
    if (applies(key, op))
      add_choice(keys, key.name, Kind::regime, key.summary, mapped(key.regimes, &Regime::name));
  }
  if (op.find_input(Role::slots) != nullptr) add_pool_keys(keys, op);
  add_choice(keys, "layout", Kind::choice, "how the tensors lie in memory",
             mapped(layouts(), &LayoutInfo::name));
  if (!op.has_axis("H") || !op.has_axis("T")) std::erase(keys.back().choices, "head_first");
  for (const LayoutInfo& layout : layouts()) {
    if (layout.serving && op.find_input(Role::slots) == nullptr) std::erase(keys.back().choices, layout.name);
  }
  if (op.has_axis("B"))
    keys.push_back(
        {"copies", Kind::count, "also runs this many copies in one call; each must match the original", "1"});
  keys.push_back(
      {kDistinct, Kind::count, "only so many head groups and batch entries differ; the others are copies"});
  keys.push_back({"seed", Kind::seed, "picks the values", "0"});
  for (const CaseKey& key : keys) {
    const bool is_regime = contains(regime_keys(), key.name, &RegimeKey::name);
    if (std::ranges::count(keys, key.name, &CaseKey::name) == 1 && is_regime == (key.kind == Kind::regime))
      continue;
    throw InputError(op.name + " has an option, a size or a type key named " + key.name,
                     "case lines already have a key of that name",
                     "rename it, and give the old name as an alias");
  }
  return keys;
}

}  // namespace

const std::vector<CaseKey>& case_keys(const Operator& op) {
  static std::mutex mutex;
  static std::map<const Operator*, std::vector<CaseKey>> all;
  const std::lock_guard lock(mutex);
  std::vector<CaseKey>& keys = all[&op];
  if (keys.empty()) keys = make_keys(op);
  return keys;
}

bool is_shape_key(std::string_view name) {
  return name == "B" || name == "T" || name == "H" || name == "copies" || name == "lengths" ||
         name == "index_dtype";
}

const CaseKey* find_key(const Operator& op, std::string_view name) {
  return find_in(case_keys(op), name, &CaseKey::name);
}

std::vector<AxisSpec> size_axes(const Operator& op) {
  return filtered(op.sizes, [](const AxisSpec& axis) { return axis.option.empty(); });
}

std::vector<OptionalTensor> optional_tensors(const Operator& op) {
  std::vector<OptionalTensor> tensors;
  for (const InputSpec& input : op.inputs) {
    if (input.presence == Presence::required || input.role == Role::offsets) continue;
    tensors.push_back({input.name, input.presence == Presence::usual, &input});
  }
  for (const OutputSpec& output : op.outputs) {
    if (op.has_backward && !output.serving)
      tensors.push_back({"d" + output.name, output.cotangent != Presence::rare, nullptr, &output});
  }
  return tensors;
}

}  // namespace fla_verify
