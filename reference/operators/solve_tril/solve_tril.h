// What the files of solve_tril share. The equations are in definition.cc.
#pragma once

#include <algorithm>

#include "reference/core/tape.h"

namespace fla_verify::triangular {

// The chunks that an operator with an axis C defines, whatever grid the rounding asks for.
inline std::vector<Chunk> own_chunks(const Call& call, Index length) {
  return chunks_of(length, {.chunk = static_cast<int>(std::min(call.size("C"), length))});
}

// A chunk's square block of a [T, C] matrix.
template <class Rows>
auto square_of(Rows& matrix, const Chunk& chunk) {
  return matrix.block(chunk.begin, 0, chunk.size, chunk.size);
}

// Both take and give [T, C].
template <class Scalar>
Matrix<Scalar> invert(const Call& call, const Matrix<Scalar>& A);
Matrix<double> invert_backward(const Call& call, const Matrix<double>& A_inv, const Matrix<double>& dA_inv);

// A chunked form whose chunks are independent, and whose one output is a square block for each.
Matrices<double> by_own_chunks(const Head<double>& head, Tape& tape, const std::string& output,
                               const std::function<Var(const Vars& inputs)>& square);

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

OptionSpec output_dtype_option();

}  // namespace fla_verify::triangular
