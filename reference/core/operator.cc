#include "reference/core/operator.h"

#include <algorithm>
#include <cmath>

#include "reference/core/call.h"

namespace fla_verify {
namespace {

template <class Spec, class Value, class Member>
const Spec* find_by(const std::vector<Spec>& specs, const Value& value, Member member) {
  const auto found = std::ranges::find(specs, value, member);
  return found == specs.end() ? nullptr : &*found;
}

}  // namespace

bool Operator::has_axis(std::string_view axis) const {
  return std::ranges::any_of(inputs,
                             [&](const InputSpec& in) { return std::ranges::count(in.axes, axis) > 0; });
}

const InputSpec* Operator::find_input(std::string_view name) const {
  return find_by(inputs, name, &InputSpec::name);
}

const InputSpec* Operator::find_input(Role role) const { return find_by(inputs, role, &InputSpec::role); }

const OutputSpec* Operator::find_output(std::string_view name) const {
  return find_by(outputs, name, &OutputSpec::name);
}

const OptionSpec* Operator::find_option(std::string_view name) const {
  return find_by(options, name, &OptionSpec::name);
}

InputSpec offsets_input() {
  return {.name = "cu_seqlens",
          .axes = {"N+1"},
          .role = Role::offsets,
          .type = "index_dtype",
          .presence = Presence::rare,
          .aliases = {"offsets", "query_start_loc", "cu_seq_lens"}};
}

OptionSpec scale_option() {
  return {.name = "scale",
          .kind = OptionKind::real,
          .summary = "multiplies the queries; K^-1/2 by default",
          .samples = {"0.3", "0.05", "1"},
          .default_of = [](const Call& call) { return 1 / std::sqrt(static_cast<double>(call.size("K"))); }};
}

}  // namespace fla_verify
