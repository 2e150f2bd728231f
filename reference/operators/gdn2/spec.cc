#include "reference/recurrences/spec.h"

#include "reference/operators/gdn2/gdn2.h"

namespace fla_verify {

const Operator& gdn2() {
  static constexpr HeadFunctions kFunctions = {erase_write::oracle<double>, erase_write::oracle<Complex>,
                                               erase_write::chunked};
  static const Operator described = [] {
    using namespace recurrences;
    Operator op = {.name = "gdn2",
                   .aliases = {"gated_deltanet2", "gated_delta_rule2"},
                   .summary = "the delta rule with gates that decay, erase and write channel by channel",
                   .head = &kFunctions};
    add_tokens(op, Rule::delta);
    add_gate(op, Rule::delta, Gate::per_channel);
    op.type_keys.push_back({"beta_dtype", {"dtype", "fp32"}});
    op.inputs.push_back({.name = "b",
                         .axes = {"B", "T", "HV", "K"},
                         .role = Role::step,
                         .type = "beta_dtype",
                         .aliases = {"erase_gate"}});
    op.inputs.push_back({.name = "w",
                         .axes = {"B", "T", "HV", "V"},
                         .role = Role::step,
                         .type = "beta_dtype",
                         .aliases = {"write_gate"}});
    add_matrix_state(op, Rule::delta);
    return op;
  }();
  return described;
}

}  // namespace fla_verify
