// The oracle's memory M and the three things that a token does to it. No row of M depends on another, so M is
// kept in bands of a few rows, each of which meets many tokens while it is in cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "reference/core/arena.h"
#include "reference/core/head.h"

namespace fla_verify::recurrences {

inline constexpr int kRows = 8;

// GCC copies Eigen's small arrays through memory, so this is a built-in.
using Doubles = double __attribute__((vector_size(4 * sizeof(double))));

// Some neighbouring columns of one row, and the same columns of a whole band.
template <class Scalar>
using Lanes = std::conditional_t<std::is_same_v<Scalar, double>, Doubles, Scalar>;
template <class Scalar>
using Tile = std::array<Lanes<Scalar>, kRows>;

// A number for each row of a band.
template <class Scalar>
using Column = Eigen::Array<Scalar, kRows, 1>;

// A matrix whose rows are padded with zeros, to be read in pieces: Lanes or Columns.
template <class Scalar, class Piece>
class Padded {
 public:
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a piece may be one scalar
  static constexpr int kSize = sizeof(Piece) / sizeof(Scalar);

  Padded(Index rows, Index columns)
      : rows_(rows), columns_(columns), width_((columns + kSize - 1) / kSize), pieces_(rows * width_) {
    std::fill_n(matrix().data(), pieces_.size() * kSize, Scalar(0));
  }
  explicit Padded(const Matrix<Scalar>& values) : Padded(values.rows(), values.cols()) { matrix() = values; }

  Index width() const { return width_; }
  Piece* operator[](Index row) { return &pieces_[row * width_]; }
  const Piece* operator[](Index row) const { return &pieces_[row * width_]; }

  Eigen::Map<Matrix<Scalar>, 0, Eigen::OuterStride<>> matrix() {
    return {reinterpret_cast<Scalar*>(pieces_.data()), rows_, columns_, Eigen::OuterStride<>(width_ * kSize)};
  }

 private:
  Index rows_, columns_, width_;
  std::vector<Piece> pieces_;
};

// For each token, a vector that runs along M's columns, as x does, or along its rows, as y does.
template <class Scalar>
using AlongColumns = Padded<Scalar, Lanes<Scalar>>;
template <class Scalar>
using AlongRows = Padded<Scalar, Column<Scalar>>;

template <class Scalar>
using Band = std::span<Tile<Scalar>>;

template <class Scalar>
class Bands {
 public:
  explicit Bands(const Matrix<Scalar>& M) : rows_(M.rows()), columns_(M.cols()), tiles_(count() * width()) {
    for_each_piece([&](Lanes<Scalar>& piece, Index i, Index j, Index count) {
      std::copy_n(&M(i, j), count, reinterpret_cast<Scalar*>(&piece));
    });
  }

  Index count() const { return (rows_ + kRows - 1) / kRows; }
  Index width() const { return (columns_ + kLanes - 1) / kLanes; }
  Band<Scalar> operator[](Index band) { return std::span(tiles_).subspan(band * width(), width()); }

  // All bands, one after another.
  std::span<Tile<Scalar>> copy_in(MatrixArena& arena) const {
    Tile<Scalar>* copy = arena.allocate<Tile<Scalar>>(tiles_.size());
    return {copy, std::uninitialized_copy(tiles_.begin(), tiles_.end(), copy)};
  }

  Matrix<Scalar> matrix() {
    Matrix<Scalar> M(rows_, columns_);
    for_each_piece([&](Lanes<Scalar>& piece, Index i, Index j, Index count) {
      std::copy_n(reinterpret_cast<Scalar*>(&piece), count, &M(i, j));
    });
    return M;
  }

 private:
  static constexpr Index kLanes = AlongColumns<Scalar>::kSize;

  template <class Function>
  void for_each_piece(Function f) {
    const Index whole = columns_ / kLanes, rest = columns_ % kLanes;
    for (Index i = 0; i < rows_; ++i) {
      const Band<Scalar> band = (*this)[i / kRows];
      for (Index c = 0; c < whole; ++c) f(band[c][i % kRows], i, c * kLanes, kLanes);
      if (rest > 0) f(band[whole][i % kRows], i, whole * kLanes, rest);
    }
  }

  Index rows_, columns_;
  std::vector<Tile<Scalar>> tiles_;
};

template <class Function>
void for_each_row(Function f) {
#pragma GCC unroll kRows
  for (int r = 0; r < kRows; ++r) f(r);
}

inline Column<Complex> row_sums(const Tile<Complex>& tile) { return Column<Complex>(tile.data()); }

// Four rows at a time: first neighbouring lanes, then the halves.
inline Column<double> row_sums(const Tile<double>& tile) {
  Column<double> sums;
#pragma GCC unroll 2
  for (int r = 0; r < kRows; r += 4) {
    const Doubles &a = tile[r], &b = tile[r + 1], &c = tile[r + 2], &d = tile[r + 3];
    const Doubles ab = Doubles{a[0], b[0], a[2], b[2]} + Doubles{a[1], b[1], a[3], b[3]};
    const Doubles cd = Doubles{c[0], d[0], c[2], d[2]} + Doubles{c[1], d[1], c[3], d[3]};
    const Doubles all = Doubles{ab[0], ab[1], cd[0], cd[1]} + Doubles{ab[2], ab[3], cd[2], cd[3]};
    std::memcpy(&sums(r), &all, sizeof all);
  }
  return sums;
}

// M z
template <class Scalar>
Column<Scalar> times(Band<Scalar> M, const Lanes<Scalar>* z) {
  Tile<Scalar> sums;
  for_each_row([&](int r) { sums[r] = M[0][r] * z[0]; });
  for (size_t c = 1; c < M.size(); ++c) for_each_row([&](int r) { sums[r] += M[c][r] * z[c]; });
  return row_sums(sums);
}

// out += M^T w
template <class Scalar>
void add_transposed_times(Band<Scalar> M, const Column<Scalar> w, Lanes<Scalar>* out) {
  for (size_t c = 0; c < M.size(); ++c) {
    std::array<Lanes<Scalar>, 2> sums{out[c], {}};  // two, so that they need not wait for each other
    for_each_row([&](int r) { sums[r % 2] += w(r) * M[c][r]; });
    out[c] = sums[0] + sums[1];
  }
}

// after = M diag(decay) + u x^T. It may be M.
template <class Scalar>
void update(Band<Scalar> after, Band<Scalar> M, const Lanes<Scalar>* decay, const Column<Scalar> u,
            const Lanes<Scalar>* x) {
  for (size_t c = 0; c < M.size(); ++c) {
    const Lanes<Scalar> kept = decay[c], written = x[c];
    for_each_row([&](int r) { after[c][r] = M[c][r] * kept + u(r) * written; });
  }
}

}  // namespace fla_verify::recurrences
