// A valid call's accessors and relatives. call_binding.cc has the validation.
#include "reference/core/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <stdexcept>

namespace fla_verify {

int Field::axis(std::string_view name) const {
  const auto found = std::ranges::find(axes, name);
  return found == axes.end() ? -1 : static_cast<int>(found - axes.begin());
}

int Field::head_axis() const {
  const auto found = std::ranges::find_if(axes, [](const std::string& a) { return a.starts_with('H'); });
  return found == axes.end() ? -1 : static_cast<int>(found - axes.begin());
}

const Tensor* Call::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Tensor& Call::tensor(std::string_view name) const {
  if (const Tensor* found = find(name)) return *found;
  throw std::out_of_range(fmt::format("this call of {} has no tensor {}", op_->name, name));
}

double Call::number(std::string_view option) const {
  const auto found = options_.find(option);
  if (found == options_.end()) {
    throw std::out_of_range(fmt::format("this call of {} has no value for {}", op_->name, option));
  }
  const std::string& text = found->second;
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
    if (field.kind == Field::Kind::input) coarsest = std::max(coarsest, precision_of(field.dtype));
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

Call Call::group(int64_t h) const {
  if (size("H") == 1) return *this;
  Tensors tensors;
  for (const Field& field : arguments_) tensors.emplace(field.name, group_of(field, tensor(field.name), h));
  return {*op_, std::move(tensors), options_};
}

Tensor Call::group_of(const Field& field, const Tensor& tensor, int64_t h) const {
  const int axis = field.head_axis();
  if (axis < 0 || size("H") == 1) return tensor;
  const int64_t heads = field.shape[axis] / size("H");
  return tensor.slice(axis, h * heads, (h + 1) * heads);
}

}  // namespace fla_verify
