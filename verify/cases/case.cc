// A case's keys and what follows from them. parse.cc reads lines; build.cc makes the tensors.
#include "verify/cases/case.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "reference/core/domain.h"
#include "reference/tensor/error.h"
#include "verify/cases/distinct.h"
#include "verify/cases/keys.h"
#include "verify/cases/serving.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

int64_t sum(const std::vector<int64_t>& numbers) { return std::reduce(numbers.begin(), numbers.end()); }

}  // namespace

std::string Case::line() const {
  std::string line = op_->name;
  for (const CaseKey& key : case_keys(*op_)) {
    const bool always = key.kind == CaseKey::Kind::size || key.name == "H" || (key.name == "T" && !packed());
    if (always || !is_default(key.name)) line += fmt::format(" {}={}", key.name, text(key.name));
  }
  return line;
}

std::string Case::default_text(std::string_view key) const {
  if (key == "T" && packed()) return std::to_string(sum(lengths()));
  if (key == op_->wide_heads && key != "H") return text("H");
  const CaseKey* found = find_key(*op_, key);
  return found == nullptr ? "" : found->default_text;
}

std::string Case::text(std::string_view key) const {
  const auto found = values_.find(key);
  return found != values_.end() ? found->second : default_text(key);
}

bool Case::is_default(std::string_view key) const {
  const auto found = values_.find(key);
  return found == values_.end() || found->second == default_text(key);
}

int64_t Case::size(std::string_view axis) const {
  if (axis == "N") return state_count(*this);
  const auto spec = std::ranges::find(op_->sizes, axis, &AxisSpec::name);
  if (spec == op_->sizes.end() && axis == "NS") return std::ssize(lengths());
  if (spec == op_->sizes.end() && axis == "NC") return checkpoint_count(*this);
  const std::string value = text(spec != op_->sizes.end() && !spec->option.empty() ? spec->option : axis);
  return value.empty() && is_shape_key(axis) ? 1 : std::stoll(value);
}

uint64_t Case::seed() const { return std::stoull(text("seed")); }

Layout Case::layout() const {
  return std::ranges::find(layouts(), text("layout"), &LayoutInfo::name)->layout;
}

std::vector<int64_t> Case::lengths() const {
  std::vector<int64_t> lengths;
  if (!packed()) lengths.assign(size("B"), size("T"));
  for (const std::string& part : split(text("lengths"), ',')) lengths.push_back(std::stoll(part));
  return lengths;
}

bool Case::lists(std::string_view key, std::string_view tensor) const {
  const auto found = values_.find(key);
  return found != values_.end() && contains(split(found->second, ','), tensor);
}

bool Case::present(std::string_view tensor) const {
  const auto chosen = [&](Presence presence) {
    return presence == Presence::rare ? lists("with", tensor) : !lists("without", tensor);
  };
  if (const InputSpec* input = op_->find_input(tensor)) {
    return input->role == Role::offsets ? packed() : chosen(input->presence);
  }
  const OutputSpec* output = tensor.starts_with('d') ? op_->find_output(tensor.substr(1)) : nullptr;
  const bool backward =
      op_->has_backward && (op_->forward_only_when.empty() || !holds(op_->forward_only_when));
  return output != nullptr && backward && holds(output->when) && chosen(output->cotangent) &&
         !is_serving(*this) && !is_fp8(state_dtype_of(*this).value_or(DType::fp32));
}

bool Case::holds(std::string_view condition) const {
  if (condition.empty()) return true;
  if (condition.starts_with('!')) return !holds(condition.substr(1));
  const OptionSpec* option = op_->find_option(condition);
  if (option == nullptr) return present(condition);
  if (option->serving) return !is_default(condition);
  const std::string value = text(condition);
  return !value.empty() && value != "false";
}

std::vector<std::string> Case::axes_of(const InputSpec& input) const {
  std::vector<std::string> axes = input.axes;
  if (lists("per_channel", input.name)) axes.push_back(input.channel_axis);
  return axes;
}

Shape Case::shape_of(const std::vector<std::string>& axes) const {
  return mapped(axes, [&](const std::string& axis) { return size(axis); });
}

DType Case::dtype_of(const InputSpec& input) const {
  if (input.is_index()) return parse_dtype(text("index_dtype")).value();
  if (input.type == name_of(DType::int64)) return DType::int64;
  const std::string main = text("dtype");
  if (const auto declared = state_dtype_of(*this); declared && input.role == Role::state && main != "fp64")
    return *declared;
  const std::string type = find_key(*op_, input.type) != nullptr ? text(input.type) : input.type;
  return parse_dtype(type == "dtype" || main == "fp64" ? main : type).value();
}

Case& Case::set(std::string_view key, int64_t value) { return set(key, std::to_string(value)); }

Case& Case::set_lengths(const std::vector<int64_t>& lengths) {
  if (find_key(*op_, "lengths") == nullptr)
    return set("B", std::ssize(lengths)).set("T", std::ranges::max(lengths));
  return set("B", "").set("T", "").set("lengths", joined(lengths, ","));
}

Case& Case::set_present(std::string_view tensor, bool present) {
  if (const InputSpec* input = op_->find_input(tensor);
      input != nullptr && input->presence == Presence::required)
    return *this;
  for (const std::string_view key : {"with", "without"}) {
    std::vector<std::string> names = split(text(key), ',');
    std::erase(names, tensor);
    if (present == (key == "with")) names.emplace_back(tensor);
    set(key, joined(names, ","));
  }
  return *this;
}

void Case::validate() const {
  if (packed() && size("B") != 1) {
    throw InputError(fmt::format("lengths is given, but B is {}.", size("B")),
                     "packed sequences lie one after another in a single batch entry.",
                     "leave out B or lengths.");
  }
  if (packed() && size("T") < sum(lengths())) {
    throw InputError(fmt::format("T is {}, but the lengths add up to {}.", size("T"), sum(lengths())),
                     "the sequences must fit in the token axis.", "leave out T: it defaults to their sum.");
  }
  const std::string& wide = op_->wide_heads;
  if (size(wide) % size("H") != 0) {
    throw InputError(
        fmt::format("{} is {}, which is no multiple of H = {}.", wide, size(wide), size("H")),
        fmt::format("each of the H heads is shared by a whole number of the {} heads.", wide),
        fmt::format("make {} a multiple of H, such as {}.", wide, (size(wide) / size("H") + 1) * size("H")));
  }
  if (size("copies") > 1 && is_serving(*this)) {
    throw InputError(
        fmt::format("copies is {}, in a case with {}.", size("copies"), serving_features(*this).front()),
        "a serving call is not copied.", "leave out copies, and raise B instead.");
  }
  validate_needs();
  validate_size();
}

void Case::validate_needs() const {
  const auto check = [&](const std::string& name, const std::vector<Condition>& needs) {
    for (const Condition& need : needs) {
      if (holds(need)) continue;
      const std::string needed = describe_condition(*op_, need);
      throw InputError(
          fmt::format("{} needs {}.", name, needed), "it has no meaning otherwise.",
          fmt::format("write the case with {} (the keys `with` and `without` add and drop tensors), "
                      "or leave {} out.",
                      needed, name));
    }
  };
  for (const OptionSpec& option : op_->options) {
    if (!holds(option.name)) continue;
    check(option.name, option.needs);
    if (!option.divides.empty()) check_divides(option, text(option.name), size(option.divides));
  }
  for (const InputSpec& input : op_->inputs) {
    if (present(input.name)) check(input.name, input.needs);
    if (lists("per_channel", input.name)) check("per_channel", {input.name});
  }
}

void Case::validate_size() const {
  const auto count = [&](const std::vector<std::string>& axes) {  // in floating point, which cannot wrap
    double product = static_cast<double>(size("copies"));
    for (const std::string& axis : axes) product *= static_cast<double>(std::max<int64_t>(size(axis), 1));
    return product;
  };
  const double elements = elements_of(*this);
  const bool can_be_copied =
      size("copies") == 1 && layout() == Layout::dense && (size("H") > 1 || size("B") > 1);
  const int64_t most = can_be_copied ? kLargestCopiedElements : kLargestElements;
  const double heads = count({"N", op_->wide_heads});
  if (elements <= static_cast<double>(most) && heads <= kLargestCount &&
      count({"T"}) <= kLargestElements / 2.0)
    return;
  throw InputError(
      fmt::format("the case has {:.3g} elements, in {:.3g} sequences times heads.", elements, heads),
      fmt::format("a case may have {} elements in its inputs and outputs, and {} sequences times heads.",
                  most, kLargestCount),
      "use fewer tokens or heads; layout=far tests large offsets with a small case.");
}

bool Case::valid() const {
  try {
    validate();
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace fla_verify
