// The delta rule's chunked form with beta = 1, which reads the memory at b * k and learns w * v.
#include "reference/recurrences/noise_model.h"

#include "reference/operators/gdn2/gdn2.h"

namespace fla_verify::erase_write {

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  using recurrences::Rule;
  const ScanPlan plan{.transposes_state = true, .gate_width = head.has("g") ? head["g"].cols() : 0};
  return scan(head, tape, plan, [&](const Vars& inputs, const Carried<Var>& before) {
    recurrences::Activated in = activate(Rule::delta, head.call, inputs);
    in.read = inputs.at("b") * in.x;
    in.y = inputs.at("w") * in.y;
    return chunk_forward(Rule::delta, in, before);
  });
}

}  // namespace fla_verify::erase_write
