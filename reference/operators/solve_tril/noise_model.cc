#include "reference/operators/solve_tril/solve_tril.h"

namespace fla_verify::triangular {

Matrices<double> by_own_chunks(const Head<double>& head, Tape& tape, const std::string& output,
                               const std::function<Var(const Vars& inputs)>& square) {
  Matrices<double> results;
  for (const Chunk& chunk : own_chunks(head.call, head.length)) {
    Head<double> part{head.call, chunk.size, {}};
    for (const auto& [name, rows] : head.tensors)
      part.tensors[name] = rows.middleRows(chunk.begin, chunk.size);
    tape.clear();
    tape.begin_chunk(chunk);
    const auto padded = [&](const Vars& inputs) -> Vars {
      const Var padding = tape.constant(Matrix<double>::Zero(chunk.size, head.call.size("C") - chunk.size));
      return {{output, join_columns({square(inputs), padding})}};
    };
    for (const auto& [name, rows] : differentiate(part, tape, padded)) {
      Matrix<double>& whole = results.try_emplace(name, head.length, rows.cols()).first->second;
      whole.middleRows(chunk.begin, chunk.size) = rows;
    }
  }
  return results;
}

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  return by_own_chunks(head, tape, "A_inv", [](const Vars& in) {
    const Var A = in.at("A");
    return unit_lower_inverse(columns_of(A, 0, A.rows));
  });
}

}  // namespace fla_verify::triangular
