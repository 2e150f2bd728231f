#include "reference/noise/dense.h"

#include <functional>

namespace fla_verify {

template <class Real>
void fill_upper(Dense<Real> x, Index diagonal, Real fill) {
  for (Index i = 0; i < x.rows; ++i) {
    std::fill(x.row(i) + std::clamp<Index>(i + diagonal + 1, 0, x.columns), x.row(i) + x.columns, fill);
  }
}

template <class Real>
void add_product(Dense<Real> out, Dense<Real> a, bool transpose_a, Dense<Real> b, bool transpose_b) {
  if (transpose_a) {
    out.matrix().noalias() += a.matrix().transpose() * b.matrix();
  } else if (transpose_b) {
    out.matrix().noalias() += a.matrix() * b.matrix().transpose();
  } else {
    out.matrix().noalias() += a.matrix() * b.matrix();
  }
  if (out.lower) fill_upper<Real>(out, 0, 0);
}

template <class Real>
void invert_unit_lower(Dense<Real> out, Dense<Real> a) {
  constexpr Index kBlock = 12;  // rows, which take the terms of all earlier blocks as one product
  out.flat().setZero();
  for (Index first = 0; first < a.rows; first += kBlock) {
    const Index count = std::min(kBlock, a.rows - first);
    add_product(out.block(first, 0, count, first), a.block(first, 0, count, first), false,
                out.block(0, 0, first, first), false);
    for (Index i = first; i < first + count; ++i) {
      auto row = out.block(i, 0, 1, first + count).flat();
      for (Index k = first; k < i; ++k) row += a.row(i)[k] * out.block(k, 0, 1, first + count).flat();
      row = -row;
      row(i) = 1;
    }
  }
}

template <class Real>
DecayWeights<Real>::DecayWeights(MatrixArena& arena, Dense<Real> G) : arena_(&arena) {
  if (G.columns > 1) {
    cover(G, 0, G.rows);
    return;
  }
  pairs_ = Dense<Real>::allocate(arena, G.rows, G.rows);
  for (Index i = 0; i < G.rows; ++i) {
    const Index count = std::min(G.rows, (i | 7) + 1);  // whole vectors
    pairs_.block(i, 0, 1, count).flat() = (G.data[i] - G.flat().head(count)).exp();
  }
  fill_upper<Real>(pairs_, 0, 0);
}

template <class Real>
void DecayWeights<Real>::cover(Dense<Real> G, Index first, Index count) {
  constexpr Real kSafeExponent = 30;
  const Index half = count / 2;
  const Dense<Real> middle = G.row_range(first + half, 1);
  const Real reach = std::max((G.row_range(first, 1).flat() - middle.flat()).maxCoeff(),
                              (middle.flat() - G.row_range(first + count - 1, 1).flat()).maxCoeff());
  if (count == 1 || !(reach > kSafeExponent)) {
    tiles_.push_back({side(G, first, count, middle, 1), side(G, first, count, middle, -1)});
    return;
  }
  tiles_.push_back({side(G, first + half, count - half, middle, 1), side(G, first, half, middle, -1)});
  cover(G, first, half);
  cover(G, first + half, count - half);
}

template <class Real>
typename DecayWeights<Real>::Side DecayWeights<Real>::side(Dense<Real> G, Index first, Index count,
                                                           Dense<Real> reference, Real sign) {
  const Dense<Real> factors = Dense<Real>::allocate(*arena_, count, G.columns);
  combine(factors, G.row_range(first, count), reference, [sign](Real g, Real r) { return sign * (g - r); });
  factors.flat() = factors.flat().exp();
  return {first, factors};
}

template <class Real>
Dense<Real> DecayWeights<Real>::weighted(Dense<Real> x, const Side& side, Real* memory) const {
  const Dense<Real> out{memory, side.factors.rows, x.columns, x.columns};
  out.flat() = x.row_range(side.first, out.rows).flat() * side.factors.flat();
  return out;
}

template <class Real>
Dense<Real> DecayWeights<Real>::part_of(Dense<Real> pairs, const Tile& tile) {
  const auto& [later, earlier] = tile;
  return pairs.block(later.first, earlier.first, later.factors.rows, earlier.factors.rows)
      .as_lower(later.first == earlier.first);
}

template <class Real>
Dense<Real> DecayWeights<Real>::scores(Dense<Real> a, Dense<Real> b) const {
  const Dense<Real> out = Dense<Real>::allocate(*arena_, a.rows, a.rows).as_lower();
  out.flat().setZero();
  if (tiles_.empty()) {
    add_product(out, a, false, b, true);
    out.flat() *= pairs_.flat();
  } else {
    Real *left = arena_->allocate<Real>(a.size()), *right = arena_->allocate<Real>(b.size());
    for (const Tile& tile : tiles_)
      add_product(part_of(out, tile), weighted(a, tile.later, left), false, weighted(b, tile.earlier, right),
                  true);
  }
  fill_upper<Real>(out, 0, 0);
  return out;
}

template <class Real>
Dense<Real> DecayWeights<Real>::mix(Dense<Real> p, bool transpose, Dense<Real> b) const {
  const Dense<Real> out = Dense<Real>::allocate(*arena_, b.rows, b.columns);
  out.flat().setZero();
  if (tiles_.empty()) {
    const Dense<Real> decayed = Dense<Real>::allocate(*arena_, p.rows, p.columns);
    decayed.flat() = p.flat() * pairs_.flat();
    add_product(out, decayed, transpose, b, false);
    return out;
  }
  Real *sources = arena_->allocate<Real>(b.size()), *sums = arena_->allocate<Real>(b.size());
  for (const Tile& tile : tiles_) {
    const Side &from = transpose ? tile.later : tile.earlier, &to = transpose ? tile.earlier : tile.later;
    const Dense<Real> sum{sums, to.factors.rows, b.columns, b.columns};
    sum.flat().setZero();
    add_product(sum, part_of(p, tile), transpose, weighted(b, from, sources), false);
    out.row_range(to.first, sum.rows).flat() += sum.flat() * to.factors.flat();
  }
  return out;
}

template void add_product(Dense<float>, Dense<float>, bool, Dense<float>, bool);
template void add_product(Dense<double>, Dense<double>, bool, Dense<double>, bool);
template void fill_upper(Dense<float>, Index, float);
template void fill_upper(Dense<double>, Index, double);
template void invert_unit_lower(Dense<float>, Dense<float>);
template void invert_unit_lower(Dense<double>, Dense<double>);
template class DecayWeights<float>;
template class DecayWeights<double>;

}  // namespace fla_verify
