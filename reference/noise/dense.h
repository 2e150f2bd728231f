// The tape's matrix kernels, on row-major memory that someone else owns. Real is float or double.
#pragma once

#include <vector>

#include "reference/core/head.h"
#include "reference/tensor/arena.h"

namespace fla_verify {

template <class Real>
struct Dense {
  Real* data = nullptr;
  Index rows = 0, columns = 0, stride = 0;

  // Only j <= i matters. A product sets the rest of such a result to zero, so that it cannot overflow.
  bool lower = false;

  static Dense allocate(MatrixArena& arena, Index rows, Index columns) {
    return {arena.allocate<Real>(rows * columns), rows, columns, columns};
  }

  Index size() const { return rows * columns; }
  Real* row(Index i) const { return data + i * stride; }
  Dense block(Index i, Index j, Index height, Index width) const {
    return {row(i) + j, height, width, stride};
  }
  Dense row_range(Index first, Index count) const { return block(first, 0, count, columns); }

  Dense as_lower(bool is_lower = true) const { return {data, rows, columns, stride, is_lower}; }

  Eigen::Map<Matrix<Real>, 0, Eigen::OuterStride<>> matrix() const {
    return {data, rows, columns, Eigen::OuterStride<>(stride)};
  }
  // Only where stride == columns.
  Eigen::Map<Eigen::Array<Real, Eigen::Dynamic, 1>> flat() const { return {data, size()}; }
};

// out_ij = f(a_ij, b_ij), where b may be one row, one column or one number, and out may be a.
template <class Real, class Function>
void combine(Dense<Real> out, Dense<Real> a, Dense<Real> b, Function f) {
  if (b.size() == 1 || (b.rows == out.rows && b.columns == out.columns)) {
    const auto is_flat = [](Dense<Real> x) { return x.stride == x.columns; };
    if (is_flat(out) && is_flat(a) && is_flat(b)) {  // one long row is faster than many short ones
      for (Dense<Real>* x : {&out, &a, &b}) *x = {x->data, 1, x->size(), x->size()};
    }
  }
  for (Index i = 0; i < out.rows; ++i) {
    Real* z = out.row(i);
    const Real *x = a.row(i), *y = b.row(b.rows == 1 ? 0 : i);
    if (b.columns == 1) {
      const Real repeated = *y;
#pragma omp simd
      for (Index j = 0; j < out.columns; ++j) z[j] = f(x[j], repeated);
    } else {
#pragma omp simd
      for (Index j = 0; j < out.columns; ++j) z[j] = f(x[j], y[j]);
    }
  }
}

// out += a b, with at most one factor transposed.
template <class Real>
void add_product(Dense<Real> out, Dense<Real> a, bool transpose_a, Dense<Real> b, bool transpose_b);

// Puts `fill` where j > i + diagonal.
template <class Real>
void fill_upper(Dense<Real> x, Index diagonal, Real fill);

// out = (I + the strictly lower part of a)^-1, by forward substitution.
template <class Real>
void invert_unit_lower(Dense<Real> out, Dense<Real> a);

// The weights D_ijc = exp(G_ic - G_jc) for j <= i, and the three ways to contract them.
//
// With a gate per channel they are never formed. They are split as exp(G_i - r) exp(r - G_j) about a
// reference row r, so that each contraction is a matrix product. Where a factor would leave the safe range,
// the triangle is cut into two triangles and a rectangle, whose factors are both at most 1.
template <class Real>
class DecayWeights {
 public:
  DecayWeights(MatrixArena& arena, Dense<Real> G);

  // out_ij = sum_c a_ic b_jc D_ijc
  Dense<Real> scores(Dense<Real> a, Dense<Real> b) const;

  // out_ic = sum_j p_ij b_jc D_ijc, or if `transpose`, out_jc = sum_i p_ij b_ic D_ijc. p must be zero above
  // its diagonal.
  Dense<Real> mix(Dense<Real> p, bool transpose, Dense<Real> b) const;

  // D_ij, where there is one gate for each token.
  Dense<Real> pairs() const { return pairs_; }

 private:
  struct Side {
    Index first = 0;
    Dense<Real> factors;
  };
  struct Tile {
    Side later, earlier;  // i and j
  };

  void cover(Dense<Real> G, Index first, Index count);
  Side side(Dense<Real> G, Index first, Index count, Dense<Real> reference, Real sign);
  Dense<Real> weighted(Dense<Real> x, const Side& side, Real* memory) const;
  static Dense<Real> part_of(Dense<Real> pairs, const Tile& tile);

  MatrixArena* arena_;
  Dense<Real> pairs_;  // for one gate per token
  std::vector<Tile> tiles_;
};

}  // namespace fla_verify
