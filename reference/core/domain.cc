#include "reference/core/domain.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace fla_verify {
namespace {

using Range = std::pair<int64_t, int64_t>;  // of flat indices

// The elements of a field that some sequence reads.
std::vector<Range> live_ranges(const Call& call, const Field& field) {
  const int64_t row = field.heads() * element_count(field.sizes());
  if (field.is_shared()) return {{0, row}};
  std::vector<Range> ranges;
  for (const Sequence& sequence : call.sequences()) {
    const auto [first, count] = field.positions_of(sequence);
    if (sequence.state < 0 || (sequence.fresh && field.per_sequence())) continue;
    ranges.emplace_back(first * row, (first + count) * row);
  }
  return ranges;
}

// The role whose bounds a field must keep.
Role bounding_role(const Call& call, const Field& field) {
  if (field.input == nullptr) return Role::plain;
  const Condition& raw = field.input->raw_when;
  return !raw.empty() && call.holds(raw) ? Role::plain : field.input->role;
}

bool in_domain(Role role, bool finite, double x) {
  if (role == Role::gate) return x <= 0 && (!finite || std::isfinite(x));
  if (role == Role::step) return x >= 0 && x <= 2;
  return std::isfinite(x) && (role != Role::positive || x > 0);
}

InputError explain(const Field& field, const Tensor& tensor, Role role, int64_t index) {
  const double x = tensor.get(index);
  const std::string& name = field.name;
  const std::string found = fmt::format("{} is {:.6g}", describe_element(field, index), x);
  if (!std::isfinite(x)) {
    return {found + ".", "the operator is defined for finite values here, so the fault lies before it.",
            fmt::format("find where {} is made; `fla-verify diagnose` shows how far the damage goes.", name)};
  }
  if (role == Role::gate) {
    const bool decays = std::ranges::all_of(tensor.values(), [](double g) { return g >= 0 && g <= 1; });
    return {fmt::format("{}, but {} must be <= 0.", found, name),
            fmt::format(
                "{} is the log of the decay. {}", name,
                decays ? fmt::format("All {} values lie in [0, 1], so these look like the decays themselves.",
                                     tensor.size())
                       : "A positive value would make the state grow."),
            fmt::format("pass log(decay), for example {} = logsigmoid(x) in place of sigmoid(x).{}", name,
                        decays ? " If the kernel takes decays, pass --convention gate=linear." : "")};
  }
  if (role == Role::step) {
    return {fmt::format("{}, but {} must lie in [0, 2].", found, name),
            "a step outside that range is unstable.", "if these are logits, apply the sigmoid first."};
  }
  return {fmt::format("{}, but {} must be above 0.", found, name),
          "the operator takes it after its activation.",
          "apply the exponential or the softplus first, or set the option that says it is raw."};
}

}  // namespace

std::optional<InputError> domain_error(const Call& call) {
  constexpr int64_t kBlock = 4096;
  std::vector<double> block(kBlock);
  for (const Field& field : call.arguments()) {
    if (!is_floating(field.dtype)) continue;
    const Tensor& tensor = call.tensor(field.name);
    const Role role = bounding_role(call, field);
    const bool finite = field.input == nullptr || field.input->finite;
    for (const auto& [begin, end] : live_ranges(call, field)) {
      for (int64_t first = begin; first < end; first += kBlock) {
        const std::span<double> values(block.data(), std::min(kBlock, end - first));
        tensor.read(first, values);
        const auto bad =
            std::ranges::find_if_not(values, [&](double x) { return in_domain(role, finite, x); });
        if (bad == values.end()) continue;
        return explain(field, tensor, role, first + (bad - values.begin())).within(call.op().name);
      }
    }
  }
  return std::nullopt;
}

std::function<bool(double)> value_domain(const Call& call, const Field& field) {
  const bool finite = field.input == nullptr || field.input->finite;
  return [role = bounding_role(call, field), finite](double x) { return in_domain(role, finite, x); };
}

void check_divides(const OptionSpec& spec, const std::string& value, int64_t size) {
  if (size % std::stoll(value) == 0) return;
  throw InputError(fmt::format("{} is {}, but {} is {}.", spec.name, value, spec.divides, size),
                   fmt::format("{} must divide {}.", spec.name, spec.divides),
                   fmt::format("change one of them, or leave {} out.", spec.name));
}

std::string describe_element(const Field& field, int64_t index) {
  std::vector<std::string> parts(field.axes.size());
  for (int a = static_cast<int>(parts.size()) - 1; a >= 0; --a) {
    const std::string& axis = field.axes[a];
    std::string label = a == field.head_axis() ? "head" : axis;
    if (axis == "B") label = "batch";
    if (axis == "T") label = "token";
    if (axis == "N") label = "sequence";
    parts[a] = fmt::format("{}={}", label, index % field.shape[a]);
    index /= field.shape[a];
  }
  return fmt::format("{}[{}]", field.name, fmt::join(parts, ", "));
}

}  // namespace fla_verify
