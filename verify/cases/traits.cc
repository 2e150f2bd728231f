#include "verify/cases/traits.h"

#include <algorithm>
#include <numeric>

#include "reference/core/serving.h"
#include "verify/cases/keys.h"
#include "verify/cases/serving.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// `source` is a case or a call.
template <class Source>
Traits shape_of(const Source& source, const std::vector<int64_t>& lengths) {
  const Operator& op = source.op();
  Traits traits;
  traits.numbers["T"] = lengths;
  traits.numbers["N"] = {std::ssize(lengths)};
  traits.numbers["group"] = {source.size(op.wide_heads) / source.size("H")};
  for (const std::string& axis : {std::string("B"), std::string("H"), op.wide_heads})
    traits.numbers[axis] = {source.size(axis)};
  for (const AxisSpec& axis : size_axes(op)) traits.numbers[axis.name] = {source.size(axis.name)};
  if (contains(lengths, 0)) traits.features.emplace(kEmptySequences);
  if (source.packed() && std::reduce(lengths.begin(), lengths.end()) < source.size("T"))
    traits.features.emplace(kPadding);
  if (!serving_features(source).empty()) traits.features.emplace(kServing);
  return traits;
}

bool has_effect(const Case& c, const CaseKey& key) {
  if (key.kind != CaseKey::Kind::type || key.name == "dtype") return true;
  return std::ranges::any_of(
      c.op().inputs, [&](const InputSpec& input) { return input.type == key.name && c.present(input.name); });
}

}  // namespace

Traits traits_of(const Case& c, bool gradients) {
  using Kind = CaseKey::Kind;
  Traits traits = shape_of(c, c.lengths());
  traits.numbers["copies"] = {c.size("copies")};
  for (const CaseKey& key : case_keys(c.op())) {
    const bool chosen = key.kind == Kind::type || key.kind == Kind::option || key.kind == Kind::regime ||
                        key.kind == Kind::choice || key.name == "per_channel";
    if (!chosen || !has_effect(c, key)) continue;
    const std::string text = c.text(key.name);
    traits.choices[key.name] = text.empty() ? kDefaultChoice : text;
  }
  if (c.packed()) traits.features.insert(offsets_input().name);
  for (const OptionalTensor& tensor : optional_tensors(c.op())) {
    if (!c.present(tensor.name)) continue;
    traits.features.insert(tensor.name);
    if (gradients && tensor.output != nullptr) traits.features.emplace(kGradients);
  }
  return traits;
}

Traits traits_of(const Call& call, Layout layout) {
  Traits traits = shape_of(call, mapped(call.sequences(), &Sequence::length));
  traits.choices["layout"] = std::ranges::find(layouts(), layout, &LayoutInfo::layout)->name;
  for (const Field& field : call.arguments()) {
    traits.features.insert(field.name);
    if (field.kind == Field::Kind::input && field.input->type == "dtype")
      traits.choices.try_emplace("dtype", name_of(field.dtype));
  }
  for (const OptionSpec& option : call.op().options) {
    const auto given = call.options().find(option.name);
    const bool unset = given == call.options().end() ||
                       (option.default_of != nullptr && call.number(option.name) == option.default_of(call));
    traits.choices[option.name] = unset ? kDefaultChoice : given->second;
    if (unset && option.serving && !option.default_text.empty())
      traits.choices[option.name] = option.default_text;
  }
  if (call.backward()) traits.features.emplace(kGradients);
  return traits;
}

}  // namespace fla_verify
