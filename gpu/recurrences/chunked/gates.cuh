// From gates and beta as the caller gave them to log decays and their derivatives, inside the main kernels.
// These are the rules of preprocess/tokens.cuh in few instructions, and lose a few of fp32's last bits.
#pragma once

#include "gpu/device/product.cuh"
#include "gpu/device/rows.cuh"
#include "gpu/recurrences/chunked/gate_tile.cuh"
#include "gpu/recurrences/preprocess/tokens.cuh"

namespace fla_verify::gpu::chunked {

// The functions of x that follow from exp(-|x|), which cannot overflow.
class Logistic {
 public:
  explicit FLA_DEVICE Logistic(float x) : x_(x), small_(fast_exp2(-kLog2E * fabsf(x))) {}

  FLA_DEVICE float sigmoid() const { return (x_ < 0.0F ? small_ : 1.0F) * fast_reciprocal(1.0F + small_); }

  FLA_DEVICE float sigmoid_slope() const {
    const float larger = fast_reciprocal(1.0F + small_);
    return small_ * larger * larger;
  }

  // log(1 + e) / e is a minimax polynomial on [0, 1], so that a slow decay keeps its digits.
  FLA_DEVICE float softplus() const {
    constexpr float kCoefficients[] = {0.0449863627F, -0.109022541F, 0.178471841F, -0.245368582F,
                                       0.332840626F,  -0.499981803F, 1.0F};
    float ratio = -0.00877887284F;
#pragma unroll
    for (const float coefficient : kCoefficients) ratio = fmaf(ratio, small_, coefficient);
    return fmaf(ratio, small_, fmaxf(x_, 0.0F));
  }

  // Good to 3e-5, which is enough for a factor that no exponential follows.
  FLA_DEVICE float rough_softplus() const {
    const float series = small_ * fmaf(small_, -0.5F, 1.0F);
    return fmaxf(x_, 0.0F) + (small_ < 0x1p-7F ? series : kLn2 * fast_log2(1.0F + small_));
  }

 private:
  float x_, small_;
};

FLA_DEVICE float activate_beta(const BetaRule& rule, float given) {
  return !rule.present ? 1.0F : rule.is_logit ? rule.ceiling * Logistic(given).sigmoid() : given;
}

// Its derivative.
FLA_DEVICE float beta_slope(const BetaRule& rule, float given) {
  return rule.is_logit ? rule.ceiling * Logistic(given).sigmoid_slope() : 1.0F;
}

// The rule for one head's raw gates, to which dt_bias has been added.
struct RawGate {
  float rate, lower_bound;  // exp(A_log) is the first

  static FLA_DEVICE RawGate of(const GateRule& rule, const StoredNumber& A_log) {
    return {fast_exp2(kLog2E * A_log.get(rule.A_log.dtype)), rule.lower_bound};
  }

  // Times `unit`.
  FLA_DEVICE float log_decay(float x, bool bounded, float unit = 1.0F) const {
    return bounded ? unit * lower_bound * fast_reciprocal(1.0F + fast_exp2(-kLog2E * rate * x))
                   : -unit * rate * Logistic(x).softplus();
  }

  // Its derivatives with respect to x and to A_log. Both are 0 where x is infinite and the decay is flat.
  FLA_DEVICE float2 slopes(float x, bool bounded) const {
    if (!bounded) return {-rate * Logistic(x).sigmoid(), -rate * Logistic(x).rough_softplus()};
    const float slope = rate * lower_bound * Logistic(rate * x).sigmoid_slope();
    return {slope, slope == 0.0F ? 0.0F : slope * x};
  }
};

// Registers cannot be indexed, so a rolled loop takes its block from one end of a fragment. This moves the
// blocks one place towards the front, and `last` in behind them; or the other way.
template <bool kForward>
FLA_DEVICE void rotate(Fragment& blocks, Accumulator last) {
#pragma unroll
  for (int n = 0; n < kSide; ++n) {
    const int place = kForward ? n : kSide - 1 - n;
    blocks[place] = n + 1 < kSide ? blocks[kForward ? place + 1 : place - 1] : last;
  }
}

// A lane's channel of a block of 16 tokens.
using Channel = float[16];

// What a thread block keeps of the rule for one head with a gate for each channel.
struct ChannelGates {
  RawGate raw;
  float bias[kMaxHeadSize];

  // One warpgroup makes it, and calls put() when it has started its other loads. A barrier follows.
  class Load {
   public:
    FLA_DEVICE Load(const GateRule& rule, int head) : rule_(rule) {
      A_log_ = {rule.A_log.state(head, 0).data, rule.A_log.dtype, rule.raw()};
#pragma unroll
      for (int n = 0; n < kOwn; ++n) {
        const int channel = thread_in_group() + n * kWarpgroupSize;
        bias_[n] = {rule.dt_bias.state(head, channel).data, rule.dt_bias.dtype, channel < rule.channels};
      }
    }

    FLA_DEVICE void put(ChannelGates& gates) const {
#pragma unroll
      for (int n = 0; n < kOwn; ++n)
        gates.bias[thread_in_group() + n * kWarpgroupSize] = bias_[n].get(rule_.dt_bias.dtype);
      if (thread_in_group() == 0) gates.raw = RawGate::of(rule_, A_log_);
    }

   private:
    static constexpr int kOwn = kMaxHeadSize / kWarpgroupSize;
    const GateRule& rule_;
    StoredNumber A_log_, bias_[kOwn];
  };
};

// One tile of a chunk's gates.
struct TileGates {
  const GlobalTensor& tensor;
  const GateRule& rule;
  const ChannelGates& parameters;
  int tile, length;  // the second is the chunk's

  // The decays of the warp's tokens, from a tile as Loads::load left it.
  FLA_DEVICE void read_decays(Channel& g, const GateTile& gates, int channel) const {
    const int first = 2 * own_block_row();
    with_tile_type([&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if constexpr (std::is_same_v<T, float>) {
          g[i] = *gates.at(i % 8, channel, first + i / 8);
        } else {
          g[i] = to_float(gates.narrow<T>().at(i % 8, channel)[8 * kChunk * (first + i / 8)]);
        }
      }
    });
    if (!rule.raw()) {
#pragma unroll
      for (float& gate : g) gate = fast_exp2(kLog2E * gate);
      return;
    }
    const RawGate raw = parameters.raw;
    const float bias = parameters.bias[kChunk * tile + channel];
    with_bound([&](bool bounded) {
#pragma unroll
      for (float& gate : g) gate = fast_exp2(raw.log_decay(gate + bias, bounded, kLog2E));
    });
    if (is_64(length)) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) g[i] = 8 * first + i < length ? g[i] : 1.0F;
  }

  // The functions that follow take the warp's 16 channels, as [channel, token]. Their loops over raw gates
  // are rolled unless a kernel has room in the instruction cache.
  template <int kUnroll = 1>
  FLA_DEVICE void read_log2_decays(Fragment& g, const GateTile& gates) const {
    read_given(g, gates);
    if (!rule.raw()) {
#pragma unroll
      for (Accumulator& block : g) block = block * kLog2E;
      return;
    }
    const RawGate raw = parameters.raw;
    const Accumulator bias = own_bias();
    with_bound([&](bool bounded) {
#pragma unroll kUnroll
      for (int j = 0; j < kSide; ++j) {
        Accumulator block;
#pragma unroll
        for (int e = 0; e < Accumulator::kSize; ++e)
          block.x[e] = raw.log_decay(g[0].x[e] + bias.x[e], bounded, kLog2E);
        rotate<true>(g, block);
      }
    });
    clear_padding(g);
  }

  // Puts those in the tile, in fp32, once every warp has read it. `sync` is a barrier for the warpgroup.
  static FLA_DEVICE void leave(const Fragment& log2_decays, GateTile& gates, auto sync) {
#pragma unroll
    for (int j = 0; j < kSide; ++j) gates.put_transposed<float>(j, warp_in_group(), log2_decays[j]);
    publish_tiles();  // the copy engine fills it next
    sync();
  }

  // As read_decays, after leave().
  static FLA_DEVICE void read_left(Channel& g, const GateTile& gates, int channel) {
#pragma unroll
    for (int i = 0; i < 16; ++i) g[i] = fast_exp2(*gates.at(i % 8, channel, 2 * own_block_row() + i / 8));
  }

  // Leaves log decays in the tile, in fp32, and returns the factor that turns them into log2.
  FLA_DEVICE float activate(GateTile& gates, auto sync) const {
    if (!arrives_narrow(tensor) && !rule.raw()) return kLog2E;
    Fragment g;
    read_log2_decays(g, gates);
    sync();
    leave(g, gates, [] { sync_warp(); });
    return 1.0F;
  }

  // Replaces the given gates by their gradient, from that of the log decays. The warp's terms of the
  // gradients of dt_bias and A_log go to `partials`, by channel of the tile.
  FLA_DEVICE void pull_back(Fragment& dg, GateTile& gates, float2* partials) const {
    if (rule.raw()) pull_through_rule(dg, gates, partials);
    sync_warp();
    with_tile_type([&]<class T>(T) {
#pragma unroll
      for (int j = 0; j < kSide; ++j) gates.put_transposed<T>(j, warp_in_group(), dg[j]);
    });
  }

 private:
  template <class Use>
  FLA_DEVICE void with_tile_type(Use use) const {
    with_type(arrives_narrow(tensor) ? tensor.dtype : DType::kFp32, use);
  }

  FLA_DEVICE void read_given(Fragment& x, const GateTile& gates) const {
    with_tile_type([&]<class T>(T) {
#pragma unroll
      for (int j = 0; j < kSide; ++j) x[j] = gates.get_transposed<T>(j, warp_in_group());
    });
  }

  FLA_DEVICE void pull_through_rule(Fragment& dg, const GateTile& gates, float2* partials) const {
    const RawGate raw = parameters.raw;
    const Accumulator bias = own_bias();
    clear_padding(dg);
    float2 sums[2] = {};
#pragma unroll 1
    for (int j = 0; j < kSide; ++j) {
      Accumulator x, gradient = dg[0];
      with_tile_type([&]<class T>(T) { x = gates.get_transposed<T>(j, warp_in_group()); });
      with_bound([&](bool bounded) {
#pragma unroll
        for (int e = 0; e < Accumulator::kSize; ++e) {
          const float2 slopes = raw.slopes(x.x[e] + bias.x[e], bounded);
          if (gradient.x[e] != 0.0F) sums[row_half(e)].y = fmaf(gradient.x[e], slopes.y, sums[row_half(e)].y);
          sums[row_half(e)].x += gradient.x[e] *= slopes.x;
        }
      });
      rotate<true>(dg, gradient);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 sum{warp_sum<4>(sums[half].x), warp_sum<4>(sums[half].y)};
      const int channel = 16 * warp_in_group() + lane_row(half);
      if (lane_index() % 4 == 0 && kChunk * tile + channel < tensor.columns) partials[channel] = sum;
    }
  }

  // Of the tokens past the chunk's end, and the channels past the tensor's.
  FLA_DEVICE void clear_padding(Fragment& blocks) const {
    const int channels = tensor.columns - kChunk * tile - 16 * warp_in_group();
    if (is_64(length) && channels >= 16) return;
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      const int tokens = Accumulator::row(e) < channels ? length - Accumulator::column(e) : 0;
#pragma unroll
      for (int j = 0; j < kSide; ++j) blocks[j].x[e] = 16 * j < tokens ? blocks[j].x[e] : 0.0F;
    }
  }

  FLA_DEVICE Accumulator own_bias() const {
    const float* bias = parameters.bias + kChunk * tile + 16 * warp_in_group() + lane_row(0);
    return by_row(bias[0], bias[8]);
  }

  // Compiles `use` for each rule, so that no branch separates the tokens.
  template <class Use>
  FLA_DEVICE void with_bound(Use use) const {
    if (rule.bounded) {
      use(true);
    } else {
      use(false);
    }
  }
};

}  // namespace fla_verify::gpu::chunked
