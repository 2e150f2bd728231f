// A warp's 16 tokens of the own side, and the sums that make their results. sweep.cuh has the algebra. x and
// u are the own side's (q, do) or (k, v); y and w are the other side's.
//
//   out += phi(x) State + a W                      o, or dv
//   dx  += phi'(x) (State [u, e]) + ds Y           dq, or dk
//
// The four warps of a warpgroup hold one chunk, and call each step together.
//
// Rounding, to the type's pieces: phi(x); a, times r in reverse; ds. z, r and e stay in fp32. With an
// fp16 piece each of these has a scale factor for every row, and add_pairs is called once, before read_state.
#pragma once

#include "gpu/based/sweep.cuh"

namespace fla_verify::gpu::based_attention {

template <class T, Pass kPass, class Piece = Bf16>
class Results {
 public:
  static constexpr bool kIsScaled = kNeedsScaling<Piece>;
  static constexpr int kPieces = kIsScaled ? 1 : kPiecesOf<T>;
  static constexpr bool kReverse = kPass == Pass::kKeyGradients;
  static constexpr bool kReads = kPass != Pass::kQueryGradient;
  static constexpr bool kPulls = kPass != Pass::kOutput;
  using Operand = Pieces<kPieces, Piece>;
  using StateTiles = SwizzledTile<Piece, kFeatures>[kPieces];

  Operand x[1], u[kTileBlocks];  // the caller loads them

  FLA_DEVICE explicit Results(float scale) : scale_(scale) {}

  // Adds the lane's share of do.o.
  template <int kBlocks>
  static FLA_DEVICE void add_dots(float (&dot)[2], const Operand (&d_o)[kBlocks],
                                  const Operand (&o)[kBlocks]) {
    if constexpr (kPieces == 1) {  // the diagonal of a product
      Accumulator product = {};
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) mma(product, d_o[n].piece[0], to_b(o[n].piece[0]));
      if (lane_row(0) / 2 != lane_index() % 4) return;
      dot[0] += lane_row(0) % 2 == 0 ? product.x[0] : product.x[1];
      dot[1] += lane_row(0) % 2 == 0 ? product.x[6] : product.x[7];
    } else {
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
        const Accumulator a = join(d_o[n]), b = join(o[n]);
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i) dot[row_half(i)] += a.x[i] * b.x[i];
      }
    }
  }

  // The query gradient starts with r and e, and leaves them in `kept` for the reverse sweep.
  FLA_DEVICE void find_weights(const float (&z)[2], const float (&dz)[2], const float (&dot)[2],
                               bool use_norm, Weights* kept, int tokens) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_row() + lane_row(half);
      const float divisor = use_norm ? z[half] + kEpsilon : 1.0F;
      r_[half] = fast_reciprocal(divisor);
      e_[half] = dz[half] * divisor - warp_sum<4>(dot[half]);
      if (lane_index() % 4 == 0 && token < tokens) kept[token] = {r_[half], e_[half]};
    }
  }

  FLA_DEVICE void clear_output() {
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) out_[n] = {};
    z_[0] = z_[1] = 0.0F;
  }

  // `scale_factors` are those of an fp16 state.
  FLA_DEVICE void pull_state(const StateTiles& state, const ScaleFactors& scale_factors = {}) {
    if constexpr (kPulls) {
      Accumulator own = join(x[0]);
      if constexpr (kIsScaled) scale_rows(own, {scale_factors.of[kQuadratic], scale_factors.of[kQuadratic]});
      const Features features(own);
      FeatureGradient gradient;
      pull_slots<0>(gradient, features, state, kIsScaled ? scale_factors.of[kLinear] : 1.0F);
      gradient.add_total_to(dx_[0]);
    }
  }

  template <class Meanwhile = Nothing>
  FLA_DEVICE void read_state(const StateTiles& state, const ScaleFactors& scale_factors = {},
                             Meanwhile meanwhile = {}) {
    if constexpr (!kReads) {
      meanwhile();
    } else if constexpr (kIsScaled) {
      read_slots<0>(features_in_range(scale_factors), state, meanwhile);
    } else {
      read_slots<0>(OwnFeatures(x[0]), state, meanwhile);
    }
  }

  // The moments, and `with_extra` below, count for one tile of values only.
  FLA_DEVICE void add_moments(const Moments& moments) {
    const Accumulator slope = moments.slope(x[0], scale_, kPulls ? 1.0F : 0.5F), own = join(x[0]);
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      if constexpr (kPulls) {
        dx_[0].x[i] += kReverse ? slope.x[i] : slope.x[i] * e_[row_half(i)];
      } else {
        z_[row_half(i)] += slope.x[i] * own.x[i];
      }
    }
  }

  // The pairs with one chunk of the other side, which is `diagonal` if it has the same tokens.
  template <int kChunks>
  FLA_DEVICE void add_pairs(const Others<kPieces, kChunks, Piece>& others, int chunk, bool diagonal,
                            bool with_extra) {
    Square dots;
    multiply<Over::kRows, false>(dots, x, others.y, chunk * kChannels, 0);
    Operand operands[kTileBlocks];
    if constexpr (kPulls) {
      Square ds;
      start_from_extra(ds, others.e + chunk * kChunk, with_extra);
      multiply<Over::kColumns, true>(ds, u, others.w, chunk * kChunk, 0);
      for_each_pair_of_tokens(
          [&](int n, int i) { ds[n].x[i] *= fmaf(dots[n].x[i], scale_ * scale_, scale_); });
      weigh(ds, others.r + chunk * kChunk, diagonal);
      round(operands, ds);
      if constexpr (kIsScaled) {
        Accumulator part[1];
        multiply<Over::kColumns, false>(part, operands, others.y, chunk * kChannels, 0);
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i) dx_[0].x[i] += part[0].x[i] * scale_factor_[row_half(i)];
      } else {
        multiply<Over::kColumns, true>(dx_, operands, others.y, chunk * kChannels, 0);
      }
    }
    if constexpr (kReads) {
      for_each_pair_of_tokens([&](int n, int i) {
        dots[n].x[i] = fmaf(dots[n].x[i], fmaf(dots[n].x[i], 0.5F * scale_ * scale_, scale_), 1.0F);
      });
      weigh(dots, others.r + chunk * kChunk, diagonal);
      if constexpr (!kReverse)
        for_each_pair_of_tokens([&](int n, int i) { z_[row_half(i)] += dots[n].x[i]; });
      round(operands, dots);
      multiply<Over::kRows, true>(out_, operands, others.w, chunk * kChunk, 0);
    }
  }

  // Divides the output by z, and stores that. The state stood for `summed` tokens of the `earlier` ones that
  // the sequence has before this chunk.
  FLA_DEVICE void normalize(const GlobalMatrix& z, int summed, int earlier, bool use_norm) {
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Every a is at least 1/2. Rounded terms that cancel must not take z below that, or to zero.
      const int token = first_row() + lane_row(half);
      const float least = 0.5F * static_cast<float>(earlier + token + 1);
      const float sum = warp_sum<4>(z_[half]) + static_cast<float>(summed), total = sum < least ? least : sum;
      if (lane_index() % 4 == 0 && z.contains(token, 0))
        reinterpret_cast<float*>(z.data)[z.offset(token, 0)] = total;
      factor[half] = use_norm ? fast_reciprocal(total + kEpsilon) : 1.0F;
      if constexpr (kIsScaled) factor[half] *= scale_factor_[half];
    }
    scale_rows(out_, factor);
  }

  // Call it once.
  FLA_DEVICE const auto& output() {
    if constexpr (kIsScaled && kReverse) scale_rows(out_, scale_factor_);
    return out_;
  }

  // Call it once.
  FLA_DEVICE const Accumulator& gradient() {
    if constexpr (!kReverse) scale_rows(dx_, r_);
    return dx_[0];
  }

 private:
  using Square = Accumulator[kTileBlocks];
  using OwnFeatures = RoundedFeatures<kPieces, Piece>;

  template <class Visit>
  static FLA_DEVICE void for_each_pair_of_tokens(Visit visit) {
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) visit(n, i);
    }
  }

  // The features take over the state's scale factors, less one for each row, to which the output is
  // converted.
  FLA_DEVICE OwnFeatures features_in_range(const ScaleFactors& scale_factors) {
    const Accumulator own = join(x[0]);
    const float largest[2] = {row_largest(own, 0), row_largest(own, 1)};
    float weight[kDegrees][2], conversion[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float size = fmaxf(largest[half], 0x1p-24F);
      const float bound = fmaxf(scale_factors.of[kConstant],
                                size * fmaxf(scale_factors.of[kLinear], size * scale_factors.of[kQuadratic]));
      const float scale_factor =
          scale_factor_for(fmaxf(bound, scale_factor_[half] * 0x1p-50F), kLeastScaleFactor);
#pragma unroll
      for (int degree = 0; degree < kDegrees; ++degree)
        weight[degree][half] = scale_factors.of[degree] * inverse(scale_factor);
      conversion[half] = scale_factor_[half] * inverse(scale_factor);
      scale_factor_[half] = scale_factor;
    }
    scale_rows(out_, conversion);
    OwnFeatures features(own, largest);
    features.weigh_degrees(own, weight);
    return features;
  }

  // These take the slots from kFirst on, as many at a time as the registers hold.
  template <int kFirst, class Meanwhile>
  FLA_DEVICE void read_slots(const OwnFeatures& features, const StateTiles& state, Meanwhile meanwhile) {
    constexpr int kCount = kPieces < 3 ? kSlots / kPieces : 1;
    Operand phi[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) phi[n] = features.slot(kFirst + n);
    multiply<Over::kRows, true>(out_, phi, state, 16 * kFirst, 0, [&] {
      if constexpr (kFirst == 0) meanwhile();
    });
    if constexpr (kFirst + kCount < kSlots) read_slots<kFirst + kCount>(features, state, meanwhile);
  }

  template <int kFirst>
  FLA_DEVICE void pull_slots(FeatureGradient& gradient, const Features& features, const StateTiles& state,
                             float linear_scale_factor) {
    constexpr int kCount = kPieces < 3 && kFirst + 4 <= kSlots ? 4 : 2;
    Accumulator dphi[kCount];
    multiply<Over::kColumns, false>(dphi, u, state, 16 * kFirst, 0);
#pragma unroll
    for (int n = 0; n < kCount; ++n) gradient.add(features, kFirst + n, dphi[n], linear_scale_factor);
    if constexpr (kFirst + kCount < kSlots)
      pull_slots<kFirst + kCount>(gradient, features, state, linear_scale_factor);
  }

  // Each pair's e, which is that of its query.
  FLA_DEVICE void start_from_extra(Square& ds, const float* others_e, bool with_extra) const {
#pragma unroll
    for (int n = 0; kReverse && n < kTileBlocks; ++n) ds[n] = broadcast_columns(others_e + 16 * n);
    for_each_pair_of_tokens([&](int n, int i) {
      ds[n].x[i] = !with_extra ? 0.0F : kReverse ? ds[n].x[i] : e_[row_half(i)];
    });
  }

  // Applies causality and, in reverse, each query's r.
  static FLA_DEVICE void weigh(Square& square, const float* others_r, bool diagonal) {
    if constexpr (kReverse) {
      for_each_pair_of_tokens(
          [&](int n, int i) { square[n].x[i] *= broadcast_columns(others_r + 16 * n).x[i]; });
    }
    if (diagonal) {
      const int lead = first_row() + Accumulator::row(0) - Accumulator::column(0);
      for_each_pair_of_tokens([&](int n, int i) {
        const int ahead = 16 * n + i % 2 + i / 4 * 8 - row_half(i) * 8;  // column - row, given lead = 0
        if (kReverse ? ahead < lead : ahead > lead) square[n].x[i] = 0.0F;
      });
    }
  }

  FLA_DEVICE void round(Operand (&rounded)[kTileBlocks], Square& square) {
    if constexpr (kIsScaled) {
      // Going forward every a is positive, and their sum is at hand.
#pragma unroll
      for (int half = 0; half < 2; ++half)
        scale_factor_[half] =
            scale_factor_for(kPulls ? row_largest(square, half) : warp_max<4>(z_[half]), kLeastScaleFactor);
      scale_rows(square, {inverse(scale_factor_[0]), inverse(scale_factor_[1])});
    }
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) rounded[n] = split<kPieces, Piece>(square[n]);
  }

  const float scale_;
  float r_[2], e_[2];  // the queries' weights, in the query gradient
  Square out_;
  float z_[2];
  float scale_factor_[2];  // of the latest rounded rows, and so of out_
  Accumulator dx_[1] = {};
};

}  // namespace fla_verify::gpu::based_attention
