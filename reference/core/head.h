// What an operator's maths sees: one wide head of one sequence that is not empty. The driver (per_head.cc)
// does the rest from the description: packing, grouped heads, pools and threads.
#pragma once

// Matrices pass between this library and code built for other instruction sets, so both must align them
// alike.
#define EIGEN_MAX_ALIGN_BYTES 32

#include <Eigen/Core>
#include <complex>
#include <map>
#include <string>
#include <string_view>

#include "reference/core/call.h"

namespace fla_verify {

class Tape;

using Index = Eigen::Index;

template <class Scalar>
using Matrix = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
template <class Scalar>
using Vector = Eigen::Matrix<Scalar, Eigen::Dynamic, 1>;

// The scalar of complex-step derivatives. A forward that is to be differentiated this way must be analytic:
// compare std::real(x), and avoid dot(), squaredNorm(), adjoint() and abs(), which conjugate.
using Complex = std::complex<double>;

// Tensors by name, less their batch, sequence and head axes:
//
//   [B, T, H, K] -> [T, K]     [N, H, K, V] -> [K, V]     [H, K] -> [1, K]
//   [B, T, H]    -> [T, 1]     [N, D]       -> [1, D]     [W, D] -> [W, D]
template <class Scalar>
using Matrices = std::map<std::string, Matrix<Scalar>, std::less<>>;

template <class Scalar>
struct Head {
  const Call& call;  // for options and sizes
  Index length = 0;

  // The floating inputs and the cotangents that are present. The cotangent of an output on narrow heads
  // goes to the first head of each group alone.
  Matrices<Scalar> tensors;

  bool has(std::string_view name) const { return tensors.contains(name); }
  const Matrix<Scalar>& operator[](const std::string& name) const { return tensors.at(name); }

  // The tensor, or a constant one if it is absent.
  Matrix<Scalar> get_or(const std::string& name, Index rows, Index columns, double absent) const {
    if (has(name)) return tensors.at(name);
    return Matrix<Scalar>::Constant(rows, columns, Scalar(absent));
  }
};

// Each function returns the outputs and, if call.backward(), this head's share of the gradients ("dq").
// A result that is left out is zero, and one that the call does not ask for is dropped.
struct HeadFunctions {
  Matrices<double> (*oracle)(const Head<double>& head);
  Matrices<Complex> (*complex_forward)(const Head<Complex>& head);  // the oracle's outputs alone; may be null
  Matrices<double> (*chunked)(const Head<double>& head, Tape& tape);
};

}  // namespace fla_verify
