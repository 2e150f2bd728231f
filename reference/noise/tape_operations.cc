// Each operation of the tape: its value, then the step that carries a cotangent d back through it.
#include <stdexcept>
#include <utility>

#include "reference/noise/tape_record.h"

namespace fla_verify {
namespace {

// The relative error of a few operations in fp32.
constexpr double kFp32Error = 0x1p-22;

// How far apart two tf32 products of the same terms lie.
constexpr double kTf32Error = 0x1p-11;

void require(bool shapes_agree) {
  if (!shapes_agree) throw std::logic_error("a chunked form combines matrices whose shapes do not agree");
}

bool repeats_to(Var x, Index rows, Index columns) {
  return (x.rows == rows || x.rows == 1) && (x.columns == columns || x.columns == 1);
}

template <class Real>
class TapeOf final : public TapeRecord<Real> {
  using Base = TapeRecord<Real>;
  using Array = Dense<Real>;
  using Unary = Tape::Unary;
  using Binary = Tape::Binary;
  using Hook = Tape::Hook;
  using Base::add, Base::at, Base::copy_of, Base::cotangent_of, Base::fresh, Base::fresh_like, Base::give,
      Base::next_key, Base::record, Base::rounded, Base::varies, Base::weights, Base::zeros;

 public:
  using Base::Base;

  Var unary(Unary operation, Var x) override {
    if (operation == Unary::detach) return record(at(x));
    if (operation == Unary::sigmoid) return sigmoid(x);
    if (operation == Unary::running_sum) return running_sum(x);
    if (operation == Unary::later_sum) return later_sum(x);
    if (operation == Unary::row_sums || operation == Unary::row_maxima) return reduce_rows(operation, x);
    const Array y = fresh_like(at(x));
    const auto in = at(x).flat();
    if (operation == Unary::exp) y.flat() = in.exp();
    if (operation == Unary::log) y.flat() = in.log();
    if (operation == Unary::sqrt) y.flat() = in.unaryExpr([](Real a) { return std::sqrt(a); });
    if (operation == Unary::softplus) y.flat() = in.max(Real(0)) + (-in.abs()).exp().log1p();
    return record(y, varies(x), [=, this](Array d) {
      if (operation == Unary::exp) d.flat() *= y.flat();
      if (operation == Unary::log) d.flat() /= in;
      if (operation == Unary::sqrt) d.flat() /= 2 * y.flat();
      if (operation == Unary::softplus) d.flat() /= (-in).exp() + 1;
      give(x, d);
    });
  }

  Var binary(Binary operation, Var a, Var b) override {
    const bool commutes = operation == Binary::add || operation == Binary::multiply;
    if (commutes && !repeats_to(b, a.rows, a.columns)) std::swap(a, b);
    if (!repeats_to(b, a.rows, a.columns))
      a = repeat(a, std::max(a.rows, b.rows), std::max(a.columns, b.columns));
    require(repeats_to(b, a.rows, a.columns));
    const Array y = fresh_like(at(a));
    if (operation == Binary::add) combine(y, at(a), at(b), std::plus());
    if (operation == Binary::subtract) combine(y, at(a), at(b), std::minus());
    if (operation == Binary::multiply) combine(y, at(a), at(b), std::multiplies());
    if (operation == Binary::divide) combine(y, at(a), at(b), std::divides());
    return record(y, varies(a) || varies(b), [=, this](Array d) {
      if (operation == Binary::divide) combine(d, d, at(b), std::divides());
      if (operation == Binary::add) {
        add(b, d);
      } else if (varies(b)) {
        const Array db = fresh_like(d);
        if (operation == Binary::subtract) db.flat() = -d.flat();
        if (operation == Binary::multiply) db.flat() = d.flat() * at(a).flat();
        if (operation == Binary::divide) db.flat() = -d.flat() * y.flat();
        give(b, db);
      }
      if (operation == Binary::multiply) combine(d, d, at(b), std::multiplies());
      give(a, d);
    });
  }

  Var affine(Var x, double factor, double offset) override {
    const Array y = fresh_like(at(x));
    y.flat() = at(x).flat() * Real(factor) + Real(offset);
    return record(y, varies(x), [=, this](Array d) {
      d.flat() *= Real(factor);
      give(x, d);
    });
  }

  Var at_least(Var x, double bound) override {
    const Array y = fresh_like(at(x));
    y.flat() = at(x).flat().max(Real(bound));
    return record(y, varies(x), [=, this](Array d) { give(x, d); });
  }

  Var hook(Hook hook, Var x) override {
    const NoiseKey forward = next_key(), backward = next_key();
    if (hook == Hook::fp32_error) {
      return record(jittered(at(x), forward), varies(x), [=, this](Array d) { give(x, d); });
    }
    if (this->hooks_are_idle()) return x;
    const Array y = hook == Hook::cotangent ? at(x) : rounded(fresh_like(at(x)), at(x), forward);
    return record(y, varies(x),
                  [=, this](Array d) { give(x, hook == Hook::value ? d : rounded(d, d, backward)); });
  }

  Var underflow(Var x, Var factor) override {
    require(repeats_to(factor, x.rows, x.columns));
    if (!underflows()) return x;
    return record(underflowed(at(x), at(factor), next_key()), varies(x), [=, this](Array d) { give(x, d); });
  }

  Var product(Var a, bool transpose_a, Var b, bool transpose_b) override {
    require((transpose_a ? a.rows : a.columns) == (transpose_b ? b.columns : b.rows));
    const Array y = zeros(transpose_a ? a.columns : a.rows, transpose_b ? b.rows : b.columns);
    add_product(y, at(a), transpose_a, at(b), transpose_b);
    return record(y, varies(a) || varies(b), [=, this](Array d) {
      if (varies(a) && transpose_a) add_product(cotangent_of(a), at(b), false, d, true);
      if (varies(a) && !transpose_a) add_product(cotangent_of(a), d, false, at(b), !transpose_b);
      if (varies(b) && transpose_b) add_product(cotangent_of(b), d, true, at(a), false);
      if (varies(b) && !transpose_b) add_product(cotangent_of(b), at(a), !transpose_a, d, false);
    });
  }

  Var transposed(Var x) override {
    return record(transposed_copy(at(x)), varies(x), [=, this](Array d) { give(x, transposed_copy(d)); });
  }

  Var lower(Var x, Index diagonal, double fill) override {
    const Array y = copy_of(at(x));
    fill_upper<Real>(y, diagonal, fill);
    return record(y.as_lower(diagonal <= 0 && fill == 0), varies(x), [=, this](Array d) {
      fill_upper<Real>(d, diagonal, 0);
      give(x, d);
    });
  }

  Var block(Var x, Index row, Index column, Index rows, Index columns) override {
    require(row >= 0 && column >= 0 && row + rows <= x.rows && column + columns <= x.columns);
    const Array part = at(x).block(row, column, rows, columns);
    return record(columns == x.columns ? part : copy_of(part), varies(x), [=, this](Array d) {
      cotangent_of(x).block(row, column, rows, columns).matrix() += d.matrix();
    });
  }

  Var join(std::span<const Var> parts, bool vertically) override {
    Index length = 0;
    for (const Var& part : parts) {
      require(vertically ? part.columns == parts[0].columns : part.rows == parts[0].rows);
      length += vertically ? part.rows : part.columns;
    }
    const auto for_each_part = [vertically, parts = this->kept(parts)](Array whole, auto visit) {
      Index i = 0, j = 0;
      for (const Var& part : parts) {
        visit(part, whole.block(i, j, part.rows, part.columns));
        (vertically ? i : j) += vertically ? part.rows : part.columns;
      }
    };
    const Array y = vertically ? fresh(length, parts[0].columns) : fresh(parts[0].rows, length);
    for_each_part(y, [this](Var part, Array place) { place.matrix() = at(part).matrix(); });
    const bool any_varies = std::ranges::any_of(parts, [this](Var part) { return varies(part); });
    return record(y, any_varies, [=, this](Array d) {
      for_each_part(d, [this](Var part, Array place) { add(part, place); });
    });
  }

  // T = (I + a)^-1 has da = -T^T dT T^T, whose lower part needs only that of dT. Rounding T's unit diagonal
  // would hide a kernel's wrong scale.
  Var inverse(Var unrounded) override {
    require(unrounded.rows == unrounded.columns);
    const Var a = round(lower(unrounded, -1, 0));
    const Array T = fresh_like(at(a)).as_lower();
    invert_unit_lower(T, at(a));
    T.matrix().diagonal().setZero();
    T.flat() *= lost_factor(next_key());
    rounded(T, T, next_key()).matrix().diagonal().setOnes();
    const NoiseKey outer = next_key(), inner = next_key();
    return record(T, varies(a), [=, this](Array d) {
      const Array half = zeros(T.rows, T.rows).as_lower();
      d.flat() = -d.flat();
      add_product(half, T, true, rounded(d, d, outer), false);
      add_product(cotangent_of(a), rounded(half, half, inner), false, T, true);
    });
  }

  Var gradient_term(Var x, Var weights, Var target, bool error_only) override {
    require(repeats_to(weights, x.rows, x.columns) && repeats_to(target, x.rows, x.columns));
    if (!varies(target) || (error_only && !is_random(this->rounding()))) return x;
    const NoiseKey key = next_key();
    return record(at(x), true, [=, this](Array d) {
      const Array term = fresh_like(d);
      combine(term, d, at(weights), std::multiplies());
      give(target, error_only ? fp32_error_of(term, key) : term);
      give(x, d);
    });
  }

  Var decayed_scores(Decay decay, Var a, Var b) override {
    require(a.rows == b.rows && a.columns == b.columns);
    const NoiseKey small = next_key(), sides = next_key();
    const bool any_varies = varies(a) || varies(b) || varies(decay.G);
    return record(weights(decay).scores(at(a), at(b)), any_varies, [=, this](Array d) {
      fill_upper<Real>(d, 0, 0);

      // With one gate for each token, kernels round the cotangent once it is decayed.
      if (decay.G.columns == 1 && varies(decay.G) && underflows())
        d = underflowed(d, weights(decay).pairs(), small);
      const Array own = take_diagonal(d);
      const Array da = weights(decay).mix(d, false, at(b)), db = weights(decay).mix(d, true, at(a));
      add_pairs(decay, at(a), da, at(b), db, sides);
      give(a, plus_own_pairs(da, own, at(b)));
      give(b, plus_own_pairs(db, own, at(a)));
    });
  }

  Var decayed_mix(Decay decay, Var p, Var b) override {
    require(p.rows == b.rows && p.columns == b.rows);
    const NoiseKey sides = next_key();
    const Array strict = copy_of(at(p));
    fill_upper<Real>(strict, 0, 0);
    const Array own = take_diagonal(strict), earlier = weights(decay).mix(strict, false, at(b));
    const bool any_varies = varies(p) || varies(b) || varies(decay.G);
    return record(plus_own_pairs(copy_of(earlier), own, at(b)), any_varies, [=, this](Array d) {
      const Array db = weights(decay).mix(strict, true, d);
      add_pairs(decay, d, earlier, at(b), db, sides);
      give(p, weights(decay).scores(d, at(b)));
      give(b, plus_own_pairs(db, own, d));
    });
  }

 private:
  // Returns the diagonal as a column, and leaves zeros in its place.
  Array take_diagonal(Array square) {
    const Array diagonal = fresh(square.rows, 1);
    for (Index i = 0; i < square.rows; ++i) diagonal.data[i] = std::exchange(square.row(i)[i], 0);
    return diagonal;
  }

  // Adds own_i x_ic to sums_ic.
  static Array plus_own_pairs(Array sums, Array own, Array x) {
    for (Index i = 0; i < x.rows; ++i) sums.row_range(i, 1).flat() += own.data[i] * x.row_range(i, 1).flat();
    return sums;
  }

  // G's cotangent gets a da, the pairs in which a token is the later, less b db, those in which it is the
  // earlier. With a gate per channel the two come from different products, which kernels take in tf32.
  void add_pairs(Decay decay, Array a, Array da, Array b, Array db, NoiseKey key) {
    if (!varies(decay.G)) return;
    const Rounding& rounding = this->rounding();
    const Array term = fresh_like(a);
    term.flat() = a.flat() * da.flat();
    if (decay.G.columns > 1 && is_random(rounding) && rounding.precision >= Precision::tf32)
      apply_jitter<Real>(kTf32Error, rounding.seed, key, std::span(term.data, term.size()), term.data);
    term.flat() -= b.flat() * db.flat();
    give(decay.G, term);
  }

  bool underflows() const { return is_random(this->rounding()) && this->rounding().has_fp16_range(); }

  Array underflowed(Array x, Array factor, NoiseKey key) {
    const Real normal = format_of(Precision::fp16).smallest_normal;
    const Array scaled = fresh_like(x), y = fresh_like(x);
    combine(scaled, x, factor, std::multiplies());
    rounded(y, scaled, key);
    combine(y, y, scaled, [normal](Real r, Real s) { return std::abs(s) < normal ? r - s : 0; });
    combine(y, y, factor, [](Real error, Real f) { return error == 0 ? 0 : error / f; });
    y.flat() += x.flat();
    return y;
  }

  Array fp32_error_of(Array x, NoiseKey key) {
    Rounding rounding = this->rounding();
    rounding.precision = std::min(rounding.precision, Precision::fp32);
    const Array error = fresh_like(x);
    apply_rounding<Real>(rounding, key, std::span(x.data, x.size()), error.data);
    error.flat() -= x.flat();
    return error;
  }

  Var repeat(Var x, Index rows, Index columns) {
    require(repeats_to(x, rows, columns));
    const Array y = zeros(rows, columns);
    combine(y, y, at(x), std::plus());
    return record(y, varies(x), [=, this](Array d) { give(x, d); });
  }

  Var reduce_rows(Unary operation, Var x) {
    const Array y = fresh(x.rows, 1);
    for (Index i = 0; i < x.rows; ++i) {
      const auto row = at(x).row_range(i, 1).flat();
      y.data[i] = operation == Unary::row_sums ? row.sum() : row.maxCoeff();
    }
    return record(y, operation == Unary::row_sums && varies(x),
                  [=, this](Array d) { combine(cotangent_of(x), cotangent_of(x), d, std::plus()); });
  }

  // Kernels take the slope as y (1 - y), which keeps y's absolute error where y is near 1.
  Var sigmoid(Var x) {
    const Array y = fresh_like(at(x));
    y.flat() = ((-at(x).flat()).exp() + 1).inverse();
    const NoiseKey key = next_key();
    return record(y, varies(x), [=, this](Array d) {
      d.flat() *= y.flat() * ((at(x).flat().exp() + 1).inverse() + (y.flat() - jittered(y, key).flat()));
      give(x, d);
    });
  }

  Var running_sum(Var x) {
    const Array y = copy_of(at(x));
    for (Index i = 1; i < y.rows; ++i) y.row_range(i, 1).flat() += y.row_range(i - 1, 1).flat();
    return record(y, varies(x), [=, this](Array d) {
      for (Index i = d.rows - 1; i > 0; --i) d.row_range(i - 1, 1).flat() += d.row_range(i, 1).flat();
      give(x, d);
    });
  }

  Var later_sum(Var x) {
    const Array y = zeros(x.rows, x.columns);
    for (Index i = x.rows - 1; i > 0; --i)
      y.row_range(i - 1, 1).flat() = y.row_range(i, 1).flat() + at(x).row_range(i, 1).flat();
    return record(y, varies(x), [=, this](Array d) {
      const Array dx = zeros(x.rows, x.columns);
      for (Index i = 1; i < x.rows; ++i)
        dx.row_range(i, 1).flat() = dx.row_range(i - 1, 1).flat() + d.row_range(i - 1, 1).flat();
      give(x, dx);
    });
  }

  Array jittered(Array x, NoiseKey key) {
    const Rounding& rounding = this->rounding();
    if (!is_random(rounding)) return x;
    const Array y = fresh_like(x);
    const double error = rounding.precision == Precision::fp64 ? 0x1p-51 : kFp32Error;
    apply_jitter<Real>(error, rounding.seed, key, std::span(x.data, x.size()), y.data);
    return y;
  }

  // A representable value times a factor near 1 rounds back to itself, so that all such values err the same
  // way: the inverse's first subdiagonal is -beta |k|^2 when a key repeats. A stretched grid hides this.
  Real lost_factor(NoiseKey key) const {
    const Rounding& rounding = this->rounding();
    Real factor = 1;
    if (rounding.kind != Rounding::Kind::keyed) return factor;
    const double size = format_of(rounding.precision).unit_roundoff / 4;
    apply_jitter<Real>(size, rounding.seed, {.site = key.site}, std::span(&factor, 1), &factor);
    return factor;
  }

  Array transposed_copy(Array x) {
    const Array y = fresh(x.columns, x.rows);
    y.matrix() = x.matrix().transpose();
    return y;
  }
};

}  // namespace

std::unique_ptr<Tape> Tape::make(const Rounding& rounding, bool gradients, bool track_peak) {
  if (rounding.kind != Rounding::Kind::none && rounding.precision != Precision::fp64) {
    return std::make_unique<TapeOf<float>>(rounding, gradients, track_peak);
  }
  return std::make_unique<TapeOf<double>>(rounding, gradients, track_peak);
}

}  // namespace fla_verify
