// The rules that a spec must keep, so that everything which reads it can rely on them.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "reference/core/options.h"
#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

using Names = std::vector<std::string>;

void require(bool holds, const std::string& problem, const std::string& rule, const std::string& fix) {
  if (!holds) throw InputError(problem, rule, fix);
}

bool is_floating_type(const std::string& name) {
  return is_floating(parse_dtype(name).value_or(DType::int32));
}

bool is_required(const InputSpec* input) { return input != nullptr && input->presence == Presence::required; }

void check_names(const Operator& op) {
  std::set<std::string> seen;
  const auto check = [&](const std::string& name, bool unique = true) {
    const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    require(!name.empty() && std::ranges::all_of(name, is_plain), fmt::format("'{}' is no name", name),
            "names are words of case lines", "use letters, digits and underscores");
    require(!unique || seen.insert(name).second, fmt::format("the name {} has two meanings", name),
            "tensors and options share their names with the gradients, and that of x is dx", "rename one");
  };
  for (const InputSpec& input : op.inputs) check(input.name), check("d" + input.name);
  for (const OutputSpec& output : op.outputs) check(output.name), check("d" + output.name);
  for (const OptionSpec& option : op.options) check(option.name);
  for (const AxisSpec& axis : op.sizes) check(axis.name, false);
  check(op.name, false);
}

void check_axes(const Operator& op, const std::string& tensor, const Names& axes) {
  Names tokens = {"B", "T"};
  std::erase_if(tokens, [&](const std::string& axis) { return !op.has_axis(axis); });
  auto axis = axes.begin();
  if (std::ranges::mismatch(tokens, axes).in1 == tokens.end()) axis += std::ssize(tokens);
  if (axis == axes.begin() && axis != axes.end() && *axis == "N") ++axis;
  if (axis != axes.end() && op.has_axis("H") && (*axis == "H" || *axis == op.wide_heads)) ++axis;
  const auto is_size = [&](const std::string& name) {
    return std::ranges::count(op.sizes, name, &AxisSpec::name) > 0;
  };
  require(
      !axes.empty() && std::all_of(axis, axes.end(), is_size),
      fmt::format("{} has the axes [{}]", tensor, fmt::join(axes, ", ")),
      fmt::format(
          "a tensor has at least one axis: first [{}], [N] or neither; then perhaps its heads; then sizes",
          fmt::join(tokens, ", ")),
      "put them in that order, and list each size in `sizes`");
}

void check_sizes(const Operator& op) {
  const auto check_known = [&](const std::string& axis) {
    const auto gives = [&](const InputSpec& in) {
      return is_required(&in) && std::ranges::count(in.axes, axis) > 0;
    };
    require(std::ranges::any_of(op.inputs, gives), fmt::format("no required input has the axis {}", axis),
            "a call takes each size from its inputs, or from an option",
            "give it to one, or leave the axis out");
  };
  for (const std::string axis : {"B", "T", "H"}) {
    if (op.has_axis(axis) || (axis == "H" && op.wide_heads != "H")) check_known(axis);
  }
  require(is_head_axis(op.wide_heads), "the wide heads are named " + op.wide_heads, "head axes start with H",
          "name them HV or HQ");
  for (const AxisSpec& axis : op.sizes) {
    require(!is_head_axis(axis.name) && axis.name != "B" && axis.name != "T" && axis.name != "N",
            "a size is named " + axis.name, "B, T, N and the names that start with H have fixed meanings",
            "rename it");
    require(axis.default_size >= 1 && axis.largest >= axis.default_size,
            fmt::format("{} has the default {} and the largest size {}", axis.name, axis.default_size,
                        axis.largest),
            "cases take their sizes from these", "make 1 <= default_size <= largest");
    if (op.find_option(axis.option) == nullptr) check_known(axis.name);
  }
}

void check_conditions(const Operator& op, const std::string& owner, const Names& conditions) {
  for (const std::string& condition : conditions) {
    const std::string name = condition.substr(condition.starts_with('!') ? 1 : 0);
    require(name.empty() || op.find_input(name) != nullptr || op.find_option(name) != nullptr,
            fmt::format("{} refers to '{}'", owner, name), "there is no such input or option",
            "name one that there is");
  }
}

void check_input(const Operator& op, const InputSpec& input) {
  check_conditions(op, input.name, input.needs);
  check_conditions(op, input.name, {input.raw_when});
  if (input.role == Role::offsets) {
    require(input.name == offsets_input().name && op.has_axis("T"), input.name + " cannot pack sequences",
            "packing needs the axis T, and offsets named cu_seqlens", "use offsets_input(), or leave it out");
  }
  if (input.is_index()) return;
  check_axes(op, input.name, input.axes);
  if (input.role == Role::derived && input.type == name_of(DType::int64)) return;  // such as labels
  require(input.type == "dtype" || is_floating_type(input.type) ||
              std::ranges::count(op.type_keys, input.type, &TypeKey::name) > 0,
          fmt::format("{} has the type '{}'", input.name, input.type), "there is no such type or type key",
          "use dtype, a name from `type_keys`, or a type such as fp32");
}

void check_output(const Operator& op, const OutputSpec& output) {
  check_conditions(op, output.name, output.linear_in);
  check_conditions(op, output.name, {output.when});
  if (output.serving) return;
  check_axes(op, output.name, output.axes);
  require(is_required(op.find_input(output.type)) || op.find_option(output.type) != nullptr ||
              is_floating_type(output.type),
          fmt::format("{} has the type '{}'", output.name, output.type), "that gives it no type",
          "name a required input, an option, or a type such as fp32");
  require(!output.causal || !op.has_axis("T") || std::ranges::count(output.axes, "T") > 0,
          output.name + " is causal, but has no axis T", "later tokens change it", "give it .causal = false");
  if (output.resumes.empty()) return;
  const InputSpec* state = op.find_input(output.resumes);
  require(state != nullptr && state->role == Role::state && state->axes == output.axes &&
              output.axes[0] == "N" && state->neutral.value_or(0) == 0 && !output.when.starts_with('!') &&
              (output.when.empty() || op.find_option(output.when) != nullptr),
          fmt::format("{} cannot resume '{}'", output.name, output.resumes),
          "a state goes in with Role::state, is 0 if absent, and comes out always or when a flag is true",
          "give both the same axes, starting with N");
}

}  // namespace

void check_spec(const Operator& op) try {
  check_names(op);
  const auto is_main = [](const InputSpec& input) { return is_required(&input) && input.type == "dtype"; };
  require(!op.outputs.empty() && std::ranges::any_of(op.inputs, is_main),
          "it lacks a main input or an output", "a case's `dtype` is the type of the main inputs",
          "give it an output, and a required input of type dtype");
  require(op.evaluator != nullptr && (op.head != nullptr) == (op.evaluator == per_head_evaluator()),
          "it has no maths, or two", "either `head` or `evaluator` computes an operator", "set one of them");
  check_sizes(op);
  check_conditions(op, "forward_only_when", {op.forward_only_when});
  for (const InputSpec& input : op.inputs) check_input(op, input);
  for (const OutputSpec& output : op.outputs) check_output(op, output);
  for (const OptionSpec& option : op.options) {
    check_conditions(op, option.name, option.needs);
    Names values = option.samples;
    if (!option.default_text.empty()) values.push_back(option.default_text);
    for (const std::string& value : values) {
      const std::string standard = canonical_option(option, value);
      require(value == standard && value.find_first_of(" \t\n=,;#") == std::string::npos,
              fmt::format("{} has the value '{}'", option.name, value),
              "a case line spells each value in one way",
              value == standard ? "use one word" : "write " + standard);
    }
  }
} catch (const InputError& error) {
  throw error.within("the spec of " + op.name);
}

}  // namespace fla_verify
