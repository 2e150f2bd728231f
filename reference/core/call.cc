// A valid call's accessors and relatives. call_binding.cc has the validation.
#include "reference/core/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "reference/core/serving.h"

namespace fla_verify {
namespace {

int last_position_axis(const Field& field) {
  if (field.holds_states() && !field.per_token()) return 0;
  return std::max({field.axis("B"), field.axis("T"), field.axis("N")});
}

}  // namespace

int Field::axis(std::string_view name) const {
  const auto found = std::ranges::find(axes, name);
  return found == axes.end() ? -1 : static_cast<int>(found - axes.begin());
}

int Field::head_axis() const {
  const auto found = std::ranges::find_if(axes, is_head_axis);
  return found == axes.end() ? -1 : static_cast<int>(found - axes.begin());
}

int64_t Field::positions() const {
  return element_count({shape.begin(), shape.begin() + last_position_axis(*this) + 1});
}

Shape Field::sizes() const {
  return {shape.begin() + std::max(last_position_axis(*this), head_axis()) + 1, shape.end()};
}

std::pair<int64_t, int64_t> Field::positions_of(const Sequence& sequence) const {
  if (!per_token()) return {per_sequence() ? sequence.state : 0, 1};
  const int tokens = axis("T");
  return {sequence.batch * (tokens < 0 ? 1 : shape[tokens]) + sequence.begin, sequence.length()};
}

const Tensor* Call::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Tensor& Call::tensor(std::string_view name) const {
  if (const Tensor* found = find(name)) return *found;
  throw std::out_of_range(fmt::format("this call of {} has no tensor {}", op_->name, name));
}

const std::string& Call::word(std::string_view option) const {
  if (const auto found = options_.find(option); found != options_.end()) return found->second;
  throw std::out_of_range(fmt::format("this call of {} has no value for {}", op_->name, option));
}

double Call::number(std::string_view option) const {
  const std::string& text = word(option);
  double value = text == "true" ? 1 : 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

bool Call::holds(std::string_view condition) const {
  if (condition.empty()) return true;
  if (condition.starts_with('!')) return !holds(condition.substr(1));
  const auto option = options_.find(condition);
  return option != options_.end() ? option->second != "false" : tensors_.contains(condition);
}

int64_t Call::size(std::string_view axis) const {
  const auto found = sizes_.find(axis);
  if (found == sizes_.end()) throw std::out_of_range(fmt::format("{} has no axis {}", op_->name, axis));
  return found->second;
}

int64_t Call::longest() const { return std::ranges::max(sequences_, {}, &Sequence::length).length(); }

bool Call::packed() const {
  const InputSpec* offsets = op_->find_input(Role::offsets);
  return offsets != nullptr && tensors_.contains(offsets->name);
}

bool Call::pooled() const {
  const InputSpec* slots = op_->find_input(Role::slots);
  return slots != nullptr && tensors_.contains(slots->name);
}

const Field* Call::find_field(std::string_view name) const {
  for (const std::vector<Field>* fields : {&arguments_, &results_}) {
    const auto found = std::ranges::find(*fields, name, &Field::name);
    if (found != fields->end()) return &*found;
  }
  return nullptr;
}

Precision Call::default_precision() const {
  Precision coarsest = Precision::fp64;
  for (const Field& field : arguments_) {
    if (field.kind != Field::Kind::input) continue;
    if (field.input->role == Role::state && (is_fp8(field.dtype) || declared_state_dtype(*this))) continue;
    coarsest = std::max(coarsest, precision_of(field.dtype));
  }
  return coarsest;
}

Call Call::forward_only() const {
  Tensors inputs;
  for (const Field& field : arguments_) {
    if (field.kind == Field::Kind::input) inputs.emplace(field.name, tensor(field.name));
  }
  return {*op_, std::move(inputs), options_};
}

Call Call::with(const Tensors& changed) const {
  Tensors tensors = changed;
  tensors.insert(tensors_.begin(), tensors_.end());
  return {*op_, std::move(tensors), options_};
}

Call Call::without(std::string_view tensor) const {
  Tensors tensors = tensors_;
  tensors.erase(std::string(tensor));
  return {*op_, std::move(tensors), options_};
}

Call Call::with_option(const std::string& name, const std::string& text) const {
  Options options = options_;
  options[name] = text;
  return {*op_, tensors_, options};
}

Call Call::with_final_states() const {
  Options options = options_;
  for (const OutputSpec& output : op_->outputs) {
    if (!output.resumes.empty() && !holds(output.when)) options[output.when] = "true";
  }
  return {*op_, tensors_, options};
}

int64_t Call::groups() const {
  const auto has_heads = [](const auto& spec) { return std::ranges::any_of(spec.axes, is_head_axis); };
  const auto is_own = [&](const InputSpec& input) { return input.is_index() || has_heads(input); };
  return std::ranges::all_of(op_->inputs, is_own) && std::ranges::all_of(op_->outputs, has_heads) ? size("H")
                                                                                                  : 1;
}

Call Call::group(int64_t h) const {
  if (groups() == 1) return *this;
  Tensors tensors;
  for (const Field& field : arguments_) tensors.emplace(field.name, group_of(field, tensor(field.name), h));
  return {*op_, std::move(tensors), options_};
}

Tensor Call::group_of(const Field& field, const Tensor& tensor, int64_t h) const {
  if (field.head_axis() < 0 || groups() == 1) return tensor;
  const int64_t heads = field.heads() / groups();
  return tensor.slice(field.head_axis(), h * heads, (h + 1) * heads);
}

}  // namespace fla_verify
