#include "reference/core/tape.h"

#include <algorithm>

namespace fla_verify {

std::vector<Chunk> chunks_of(Index length, const Rounding& rounding) {
  std::vector<Chunk> chunks;
  for (Index begin = 0, edge = rounding.chunk - rounding.phase; begin < length; edge += rounding.chunk) {
    chunks.push_back({begin, std::min(edge, length) - begin});
    begin = edge;
  }
  return chunks;
}

Matrices<double> differentiate(const Head<double>& head, Tape& tape,
                               const std::function<Vars(const Vars& inputs)>& forward) {
  Vars inputs;
  for (const InputSpec& input : head.call.op().inputs) {
    if (head.has(input.name)) inputs[input.name] = tape.variable(head[input.name]);
  }
  Matrices<double> results;
  for (const auto& [name, output] : forward(inputs)) {
    results[name] = tape.value(output);
    if (head.has("d" + name)) tape.add_cotangent(output, head["d" + name]);
  }
  if (head.call.backward()) {
    tape.backward();
    for (const auto& [name, input] : inputs) results["d" + name] = tape.gradient(input);
  }
  return results;
}

}  // namespace fla_verify
