#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "reference/tensor/error.h"
#include "verify/formats/conventions/descriptions.h"
#include "verify/formats/files/binding_steps.h"
#include "verify/plugin/strided.h"

namespace fla_verify {
namespace {

constexpr int64_t kMostHeads = 128;  // an axis longer than this is taken for tokens

using Axes = std::vector<std::string>;
using Sizes = std::map<std::string, int64_t, std::less<>>;

// How a dump may have ordered its axes.
struct Reading {
  bool head_first = false, state_v_first = false;

  int exchanged(const Operator& op, const std::string& name, int rank) const {
    const OutputSpec* output = op.find_output(name);
    return exchanged_axis(axes_of(op, name, rank), output != nullptr && output->serving, head_first,
                          state_v_first);
  }
};

// The axes' sizes under a reading, unless the tensors then disagree.
std::optional<Sizes> sizes_under(const Bound& bound, Reading reading) {
  Sizes sizes;
  for (const auto& [name, tensor] : bound.contents.tensors) {
    const Axes axes = axes_of(*bound.op, name, tensor.rank());
    Shape shape = tensor.shape();
    if (const int first = reading.exchanged(*bound.op, name, tensor.rank()); first >= 0)
      std::swap(shape[first], shape[first + 1]);
    for (std::size_t a = 0; a < axes.size() && is_floating(tensor.dtype()); ++a) {
      if (sizes.try_emplace(axes[a], shape[a]).first->second != shape[a]) return std::nullopt;
    }
  }
  return sizes;
}

// Packed offsets end at the number of tokens, which tells the token axis from the heads.
std::optional<int64_t> last_offset(const Bound& bound) {
  const InputSpec* offsets = bound.op->find_input(Role::offsets);
  const auto found = bound.contents.tensors.find(offsets == nullptr ? "" : offsets->name);
  if (found == bound.contents.tensors.end() || found->second.size() == 0) return std::nullopt;
  const double last = found->second.get(found->second.size() - 1);
  return std::abs(last) < 1e18 ? std::optional(static_cast<int64_t>(last)) : std::nullopt;
}

// For shapes that agree either way.
bool looks_head_first(Bound& bound, Sizes sizes) {
  const int64_t second = sizes["T"], third = std::max(sizes["H"], sizes[bound.op->wide_heads]);
  const std::optional<int64_t> tokens = last_offset(bound);
  if (second <= 1 && third <= 1) return false;
  if (second != third && (tokens == second || tokens == third)) return tokens == third;
  if (second > third) {
    bound.notes.push_back(
        fmt::format("the tensors are read as token-major, with T = {} and {} head{}; "
                    "--set head_first=true says otherwise",
                    second, third, third == 1 ? "" : "s"));
    return false;
  }
  if (third > kMostHeads && second < third) return true;
  throw InputError(
      fmt::format("the tensors are [B, {}, {}, ...], which is [B, T, heads] or [B, heads, T]", second, third),
      "every shape agrees with both readings.",
      "pass --set head_first=false for the first, or --set head_first=true for the second.");
}

// The values that a flag may have, the usual one first.
std::vector<bool> choices(Metadata& metadata, const char* key, bool may_guess) {
  const auto stated = metadata.extract(key);
  if (stated) return {stated.mapped() == "true"};
  return may_guess ? std::vector{false, true} : std::vector{false};
}

// If none fits, the usual one, whose errors are the easiest to follow.
Reading choose_reading(Bound& bound, bool case_file) {
  const Operator& op = *bound.op;
  const std::vector<bool> heads =
      choices(bound.contents.metadata, kHeadFirst, op.has_axis("B") && op.has_axis("T") && op.has_axis("H"));
  const std::vector<bool> states = choices(bound.contents.metadata, kStateVFirst, !case_file);
  for (const bool state_v_first : states) {
    std::vector<Reading> fitting;
    for (const bool head_first : heads) {
      if (sizes_under(bound, {head_first, state_v_first})) fitting.push_back({head_first, state_v_first});
    }
    if (fitting.empty()) continue;
    const bool second =
        fitting.size() == 2 && !case_file && looks_head_first(bound, *sizes_under(bound, fitting[0]));
    const Reading reading = fitting[second ? 1 : 0];
    if (reading.head_first != heads.front()) {
      bound.notes.emplace_back("by their shapes, the tensors are read as head-first, [B, heads, T, dim]");
    }
    if (reading.state_v_first != states.front()) {
      bound.notes.emplace_back("by their shapes, the states are read as [N, heads, V, K]");
    }
    return reading;
  }
  return {heads.front(), states.front()};
}

// Packed kernels often take [T, heads, dim].
void add_batch_axis(Bound& bound) {
  const InputSpec& first = bound.op->inputs.front();
  const auto found = bound.contents.tensors.find(first.name);
  if (found == bound.contents.tensors.end() || found->second.rank() + 1 != std::ssize(first.axes)) return;
  Tensors widened = bound.contents.tensors;
  for (auto& [name, tensor] : widened) {
    const Axes axes = axes_of(*bound.op, name, tensor.rank() + 1),
               own = axes_of(*bound.op, name, tensor.rank());
    if (axes.empty() && !own.empty() && own.front() == "B") return;
    if (axes.empty() || axes.front() != "B") continue;
    Shape shape = tensor.shape();
    shape.insert(shape.begin(), 1);
    tensor = tensor.reshaped(shape);
  }
  bound.contents.tensors = std::move(widened);
  bound.notes.emplace_back("the tensors have no batch axis, and are read with B = 1");
}

// A convention that orders axes is applied later, so what the layout flags state is added to it.
bool defers_to_convention(Metadata& metadata) {
  Convention convention = convention_of(metadata);
  if (!convention.has("head_first=true") && !convention.has("state=vk")) return false;
  for (const auto& [flag, setting] : {std::pair(kHeadFirst, "head_first=true"), {kStateVFirst, "state=vk"}}) {
    if (choices(metadata, flag, false).front()) convention = convention.with(setting);
  }
  metadata[kConventionKey] = convention.text();
  return true;
}

}  // namespace

std::vector<std::string> axes_of(const Operator& op, std::string_view tensor, int rank) {
  const std::optional<Field::Kind> kind = kind_of(op, tensor);
  if (!kind) return {};
  if (kind == Field::Kind::cotangent || kind == Field::Kind::gradient) tensor.remove_prefix(1);
  const InputSpec* input = op.find_input(tensor);
  Axes axes = input != nullptr ? input->axes : op.find_output(tensor)->axes;
  if (input != nullptr && !input->channel_axis.empty() && rank > std::ssize(axes))
    axes.push_back(input->channel_axis);
  return std::ssize(axes) == rank ? axes : Axes();
}

void restore_axes(Bound& bound, bool case_file) {
  if (!case_file) add_batch_axis(bound);
  if (defers_to_convention(bound.contents.metadata)) return;
  const Reading reading =
      choose_reading(bound, case_file || bound.contents.metadata.contains(kConventionKey));
  for (auto& [name, tensor] : bound.contents.tensors) {
    const int first = reading.exchanged(*bound.op, name, tensor.rank());
    if (first >= 0) tensor = exchange_axes(tensor, first);
  }
}

}  // namespace fla_verify
