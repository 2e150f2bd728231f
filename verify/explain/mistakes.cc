#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/core/serving.h"
#include "verify/explain/causes.h"
#include "verify/formats/files/names.h"
#include "verify/plugin/strided.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using Mistakes = std::vector<Mistake>;

// Reads each [rows, columns] matrix of the last two axes as if it were stored [columns, rows].
Tensor read_transposed(const Tensor& tensor) {
  Shape stored = tensor.shape();
  std::swap(stored.end()[-2], stored.back());
  return exchange_axes(tensor.reshaped(stored), tensor.rank() - 2);
}

void add_options(const Call& call, Mistakes& mistakes) {
  const auto needed = [&](const std::string& name) {
    const auto needs = [&](const auto& spec) { return call.holds(spec.name) && contains(spec.needs, name); };
    return std::ranges::any_of(call.op().options, needs) || std::ranges::any_of(call.op().inputs, needs);
  };
  for (const OptionSpec& option : call.op().options) {
    if (option.serving) continue;
    const bool set = call.holds(option.name);
    const bool allowed = std::ranges::all_of(option.needs, [&](const Condition& c) { return call.holds(c); });
    const bool shapes_results = std::ranges::any_of(
        call.op().outputs, [&](const OutputSpec& output) { return output.when.ends_with(option.name); });
    if (option.kind == OptionKind::flag && allowed && !needed(option.name) && !shapes_results) {
      mistakes.push_back(
          {fmt::format("{}={}", option.name, !set), call.with_option(option.name, set ? "false" : "true")});
    }
    if (option.kind == OptionKind::word) {
      for (std::string word : option.samples) {
        if (set && word == call.word(option.name)) word = option.default_text;
        if (!word.empty())
          mistakes.push_back({option.name + "=" + word, call.with_option(option.name, word)});
      }
    }
    if (option.default_of == nullptr) continue;
    if (call.number(option.name) != 1)
      mistakes.push_back({option.name + " left out", call.with_option(option.name, "1")});
    if (const double usual = option.default_of(call); usual != call.number(option.name) && usual != 1) {
      mistakes.push_back(
          {option.name + " left at its default", call.with_option(option.name, fmt::format("{}", usual))});
    }
  }
}

void add_shared_flags(const Call& call, Mistakes& mistakes) {
  const auto is_set = [&](const OptionSpec* o) { return o->kind == OptionKind::flag && call.holds(o->name); };
  for (const SharedArgument& shared : shared_arguments(call.op())) {
    if (!std::ranges::all_of(shared.options, is_set)) continue;
    Call changed = call;
    for (const OptionSpec* option : shared.options) changed = changed.with_option(option->name, "false");
    mistakes.push_back({shared.name + "=false", changed});
  }
}

void add_input(const Call& call, const Field& field, Mistakes& mistakes) {
  const InputSpec& input = *field.input;
  const std::string& name = field.name;
  const Tensor& tensor = call.tensor(name);
  const auto add = [&](const std::string& text, const Tensor& changed) {
    if (!changed.identical(tensor)) mistakes.push_back({name + " " + text, call.with({{name, changed}})});
  };
  const bool raw = !input.raw_when.empty() && call.holds(input.raw_when);
  if (input.neutral && !raw) add("ignored", map_values(tensor, [&](double) { return *input.neutral; }));
  if (input.role == Role::state && field.sizes().size() > 1) add("transposed", read_transposed(tensor));
  if (input.role == Role::gate && !raw) {
    add("taken in base 2", map_values(tensor, [](double g) { return g * std::numbers::ln2; }));
    add("scaled by log2(e) once too often",
        map_values(tensor, [](double g) { return g * std::numbers::log2e; }));
  }
  if (input.role == Role::step && !raw) {
    add("taken for a logit", map_values(tensor, [](double x) { return 1 / (1 + std::exp(-x)); }));
  }
  if (precision_of(field.dtype) < Precision::bf16 && input.type != "dtype")
    add("rounded to bf16", tensor.cast(DType::bf16).cast(field.dtype));
  if (const int axis = field.head_axis(); axis >= 0 && field.shape[axis] > 1) {
    add("read from head 0 for every head", tensor.take(axis, std::vector<int64_t>(field.shape[axis], 0)));
  }
}

void add_head_order(const Call& call, Mistakes& mistakes) {
  if (call.size("H") == 1 || call.group_size() == 1) return;
  std::vector<int64_t> heads(call.wide_heads());
  for (int64_t h = 0; h < std::ssize(heads); ++h) heads[h] = h % call.size("H");
  Tensors tiled;
  for (const Field& field : call.arguments()) {
    if (field.axis("H") >= 0) tiled[field.name] = call.tensor(field.name).take(field.axis("H"), heads);
  }
  mistakes.push_back({"tiled heads: wide head h reading narrow head h mod H", call.with(tiled)});
}

// Those that leave the call valid without them, and its results as they are.
void add_serving_inputs(const Call& call, Mistakes& mistakes) {
  for (const char* name : {kHasInitialState, kParentTokens}) {
    if (call.serving() && call.holds(name))
      mistakes.push_back({std::string(name) + " ignored", call.without(name)});
  }
}

// All tokens as one sequence, from the first one's state.
void add_lost_boundaries(const Call& call, Mistakes& mistakes) {
  if (!call.packed() || call.pooled() || call.serving() || call.sequences().size() < 2) return;
  const std::string& name = call.op().find_input(Role::offsets)->name;
  Tensor offsets = call.tensor(name).clone();
  for (int64_t n = 1; n < offsets.size(); ++n)
    offsets.set(n, static_cast<double>(call.sequences().back().end));
  const auto only_tokens = [call](Tensors results) {
    if (results.size() > 1)
      std::erase_if(results, [&](const auto& r) { return call.find_field(r.first)->axis("T") < 0; });
    return results;
  };
  mistakes.push_back({"the boundaries between sequences ignored", call.with({{name, offsets}}), only_tokens});
}

// The state written [V, K], whether it is read that way or not.
void add_transposed_state(const Call& call, const Field& output, Mistakes& mistakes) {
  const auto undo = [name = output.name](Tensors results) {
    if (results.contains(name)) results[name] = read_transposed(results[name]);
    return results;
  };
  mistakes.push_back({output.name + " transposed", call, undo});
  const std::string& input = output.output->resumes;
  if (const Tensor* state = call.find(input)) {
    mistakes.push_back(
        {"the state transposed, in and out", call.with({{input, read_transposed(*state)}}), undo});
  }
}

}  // namespace

std::vector<Mistake> known_mistakes(const Call& call) {
  Mistakes mistakes;
  add_options(call, mistakes);
  add_shared_flags(call, mistakes);
  for (const Field& field : call.arguments()) {
    if (field.kind == Field::Kind::cotangent) {
      mistakes.push_back(
          {field.name + " ignored", call.with({{field.name, Tensor(field.dtype, field.shape)}})});
    } else if (is_floating(field.dtype)) {
      add_input(call, field, mistakes);
    }
  }
  if (call.backward()) return mistakes;  // the rest change what a gradient is taken of
  add_head_order(call, mistakes);
  add_lost_boundaries(call, mistakes);
  add_serving_inputs(call, mistakes);
  for (const Field& field : call.results()) {
    if (!field.output->resumes.empty() && field.sizes().size() > 1)
      add_transposed_state(call, field, mistakes);
  }
  return mistakes;
}

}  // namespace fla_verify
