// Every operator. Each function is defined in the spec.cc of its folder under operators/, or of recurrences/.
#include "reference/core/operator.h"

namespace fla_verify {

const Operator& based();
const Operator& path_attn();
const Operator& path_fwd_stage();
const Operator& scaled_dot_kkt();
const Operator& solve_tril();
const Operator& gated_oja_rule();
const Operator& delta_rule();
const Operator& gated_delta_rule();
const Operator& kda();
const Operator& simple_gla();
const Operator& gla();

const std::vector<const Operator*>& operators() {
  static const std::vector<const Operator*> all = {
      &based(),
      &path_attn(),
      &path_fwd_stage(),
      &scaled_dot_kkt(),
      &solve_tril(),
      &gated_oja_rule(),
      &delta_rule(),
      &gated_delta_rule(),
      &kda(),
      &simple_gla(),
      &gla(),
  };
  return all;
}

}  // namespace fla_verify
