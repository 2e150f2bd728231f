// The feature map:  1 + s + s^2 / 2 = sum_f weight_f phi_f(x) phi_f(y)  with  s = scale x.y.
//
// Each product x_a x_b is taken once, so 160 features do for 273. They form 10 slots of 16. In an operand,
// lane t of a quad holds four channels of a token, its elements e = 0..3. Feature (slot, t, e) is that
// channel times a partner, which the same lane or one of two others holds:
//
//   slot   partner                                 weight
//   0      1                                       scale
//   1      itself                                  scale^2 / 2
//   2      element e + 1                           scale^2
//   3      element e + 2, for e < 2                scale^2
//          for e >= 2 the whole feature is 1       1 / 8
//   4..7   element e + slot - 4 of lane t + 1      scale^2
//   8      element e + 1 of lane t + 2             scale^2
//   9      element e of lane t + 2 for t < 2, else its element e + 2        (lanes and elements modulo 4)
//
// So features and their gradients are formed in registers, with a few shuffles for each token.
#pragma once

#include "gpu/based/feature_scaling.cuh"
#include "gpu/based/pieces.cuh"

namespace fla_verify::gpu::based_attention {

inline constexpr int kChannels = 16;
inline constexpr int kSlots = 10;
inline constexpr int kFeatures = kSlots * kChannels;

// Whose elements a slot's partners are. kTurned is the opposite lane's, turned by two in lanes 2 and 3.
enum Neighbour { kOwn, kNext, kOpposite, kTurned, kNeighbours };

FLA_DEVICE constexpr int neighbour_of(int slot) {
  return slot < 4 ? kOwn : slot < 8 ? kNext : slot == 8 ? kOpposite : kTurned;
}
FLA_DEVICE constexpr int shift_of(int slot) { return slot < 4 ? slot - 1 : slot < 8 ? slot - 4 : 9 - slot; }
FLA_DEVICE constexpr bool is_constant(int slot, int channel) { return slot == 3 && channel >= 8; }
FLA_DEVICE constexpr Part degree_of(int slot, int channel) {
  return slot == 0 ? kLinear : is_constant(slot, channel) ? kConstant : kQuadratic;
}

FLA_DEVICE float feature_weight(int slot, int channel, float scale) {
  return slot == 0 ? scale : is_constant(slot, channel) ? 0.125F : scale * scale * (slot == 1 ? 0.5F : 1.0F);
}

// The partner of a channel, in a slot from 1 on.
FLA_DEVICE int partner_channel(int slot, int channel) {
  const int lane = channel % 8 / 2, neighbour = neighbour_of(slot);
  const int element =
      (channel % 2 + channel / 8 * 2 + shift_of(slot) + (neighbour == kTurned ? lane & 2 : 0)) % 4;
  return (lane + min(neighbour, int{kOpposite})) % 4 * 2 + element % 2 + element / 2 * 8;
}

// The same, as an index into the neighbour's accumulator.
FLA_DEVICE constexpr int partner_index(int slot, int i) {
  const int element = (i % 2 + i / 4 * 2 + shift_of(slot)) % 4;
  return element % 2 + (i & 2) + element / 2 * 4;
}

template <class Word>
FLA_DEVICE Word from_quad_lane(Word value, int distance) {
  return shuffle(value, (lane_index() & ~3) | ((lane_index() + distance) & 3));
}

FLA_DEVICE float turned(const Accumulator& block, int i) {
  return (lane_index() & 2) != 0 ? block.x[i ^ 4] : block.x[i];
}

// The features of a warp's 16 tokens.
class Features {
 public:
  FLA_DEVICE explicit Features(const Accumulator& x) {
    x_[kOwn] = x;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      x_[kNext].x[i] = from_quad_lane(x.x[i], 1);
      x_[kOpposite].x[i] = from_quad_lane(x.x[i], 2);
    }
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) x_[kTurned].x[i] = turned(x_[kOpposite], i);
  }

  FLA_DEVICE float own(int i) const { return x_[kOwn].x[i]; }
  FLA_DEVICE float partner(int slot, int i) const { return x_[neighbour_of(slot)].x[partner_index(slot, i)]; }

  FLA_DEVICE Accumulator slot(int slot) const {
    Accumulator phi;
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      phi.x[i] = slot == 0 ? own(i) : is_constant(slot, i * 2) ? 1.0F : own(i) * partner(slot, i);
    }
    return phi;
  }

 private:
  Accumulator x_[kNeighbours];
};

// The same, rounded for the tensor cores.
template <int kPieces, class Piece = Bf16>
class RoundedFeatures {
 public:
  FLA_DEVICE explicit RoundedFeatures(const Pieces<kPieces>& x) : features_(join(x)) {}
  FLA_DEVICE Pieces<kPieces> slot(int slot) const { return split<kPieces>(features_.slot(slot)); }

 private:
  Features features_;
};

// One piece is multiplied as it is, two elements at a time.
template <class Piece>
class RoundedFeatures<1, Piece> {
 public:
  using Operand = Pieces<1, Piece>;

  FLA_DEVICE explicit RoundedFeatures(const Operand& x) : linear_(x), first_(x) {
    find_partners(x);
    constant_[0] = constant_[1] = pack<Piece>(1.0F, 1.0F);
  }

  // The features of the lane's two tokens times their weights, which act on the first factor.
  FLA_DEVICE RoundedFeatures(const Operand& x, const float (&weight)[2])
      : linear_(weighted(join(x), weight)), first_(linear_) {
    find_partners(x);
    set_constant(weight);
  }

  // For fp16, where a product's factors share its size so that both stay in range. weigh_degrees must follow.
  FLA_DEVICE RoundedFeatures(const Accumulator& x, const float (&largest)[2])
      : scale_factor_{scale_factor_for(largest[0] * 0x1p7F, 0x1p-31F),
                      scale_factor_for(largest[1] * 0x1p7F, 0x1p-31F)} {
    find_partners(weighted(x, {inverse(scale_factor_[0]), inverse(scale_factor_[1])}));
  }

  FLA_DEVICE void weigh_degrees(const Accumulator& x, const float (&weight)[kDegrees][2]) {
    set_constant(weight[kConstant]);
    linear_ = weighted(x, weight[kLinear]);
    first_ =
        weighted(x, {weight[kQuadratic][0] * scale_factor_[0], weight[kQuadratic][1] * scale_factor_[1]});
  }

  FLA_DEVICE Operand slot(int slot) const {
    if (slot == 0) return linear_;
    Operand partners;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* pairs = pairs_[neighbour_of(slot)];
      const int low = partner_index(slot, 2 * i), high = partner_index(slot, 2 * i + 1);
      partners.piece[0].r[i] = low % 2 == 0 ? pairs[low / 2] : pairs[low / 2] >> 16 | pairs[high / 2] << 16;
    }
    Operand phi = multiply_elements(first_, partners);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (is_constant(slot, i * 4)) phi.piece[0].r[i] = constant_[i % 2];
    }
    return phi;
  }

 private:
  static FLA_DEVICE Operand weighted(Accumulator x, const float (&weight)[2]) {
    scale_rows(x, weight);
    return split<1, Piece>(x);
  }

  FLA_DEVICE void find_partners(const Operand& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs_[kOwn][i] = x.piece[0].r[i];
      pairs_[kNext][i] = from_quad_lane(x.piece[0].r[i], 1);
      pairs_[kOpposite][i] = from_quad_lane(x.piece[0].r[i], 2);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs_[kTurned][i] = (lane_index() & 2) != 0 ? pairs_[kOpposite][i ^ 2] : pairs_[kOpposite][i];
  }

  FLA_DEVICE void set_constant(const float (&weight)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) constant_[half] = pack<Piece>(weight[half], weight[half]);
  }

  Operand linear_, first_;
  uint32_t pairs_[kNeighbours][4], constant_[2];
  float scale_factor_[2];  // of the partners
};

// Pulls the features' gradients back to the channels, a slot at a time.
class FeatureGradient {
 public:
  // Slot 0's gradient lacks `linear_scale_factor`.
  FLA_DEVICE void add(const Features& features, int slot, const Accumulator& dphi,
                      float linear_scale_factor) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      if (slot == 0) {
        dx_[kOwn].x[i] += dphi.x[i] * linear_scale_factor;
      } else if (!is_constant(slot, i * 2)) {
        dx_[kOwn].x[i] += dphi.x[i] * features.partner(slot, i);
        dx_[neighbour_of(slot)].x[partner_index(slot, i)] += dphi.x[i] * features.own(i);
      }
    }
  }

  FLA_DEVICE void add_total_to(Accumulator& dx) const {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      dx.x[i] += dx_[kOwn].x[i] + from_quad_lane(dx_[kNext].x[i], 3) +
                 from_quad_lane(dx_[kOpposite].x[i] + turned(dx_[kTurned], i), 2);
    }
  }

 private:
  Accumulator dx_[kNeighbours] = {};
};

}  // namespace fla_verify::gpu::based_attention
