// What a scan holds of one chunk in shared memory, for each way of factoring the gates. Both kinds give X+,
// X~ and Z as an operand times a factor for each token, of which one is trivial. Block (c, i) is 16 channels
// of 16 tokens.
#pragma once

#include "gpu/chunked/problem.cuh"
#include "gpu/device/rows.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kScanWarps = 8;
inline constexpr int kScanThreads = kScanWarps * kWarpSize;

// Which decay of a token is meant: exp(G), or exp(G_last - G).
enum class Span { kFromStart, kToEnd };

// A block of a panel as a B operand whose outer index is the token.
template <class T>
FLA_DEVICE OperandB<T> by_token(const Square& panel, int c, int i) {
  return panel.at[c][i].b_transposed<T>();
}
template <class T>
FLA_DEVICE OperandB<T> by_token(const Tile<T, kChunk, kChunk>& panel, int c, int i) {
  return load_b(panel, 16 * i, 16 * c);
}

template <class T, int kPanelCount>
struct StageBase {
  using Element = T;
  static constexpr int kPanels = kPanelCount;

  Solver solver;
  Tile<T, kChunk, 16> rows[kScanWarps];  // each warp's channels of Y, or of B in reverse
};

template <class T, int kPanels>
struct ChannelStage : StageBase<T, kPanels> {
  Addresses addresses[kPanels];
  Triangle weights;
  Square decayed[kPanels];

  // A scan that does not read along x leaves the last two members out.
  static size_t bytes(bool with_probes) {
    return sizeof(ChannelStage) - (with_probes ? 0 : sizeof(Triangle) + sizeof(Square[kPanels]));
  }

  FLA_DEVICE void fetch_panels(const Problem& p, int64_t record, const TokenRange& /*tokens*/, int /*head*/) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      fetch<kScanThreads>(addresses[panel], p.addresses[record * kPanels + panel]);
      if (p.decayed != nullptr) fetch<kScanThreads>(decayed[panel], p.decayed[record * kPanels + panel]);
    }
  }

  FLA_DEVICE const Square& read(int panel) const { return addresses[panel].read; }
  FLA_DEVICE const Square& write(int panel) const { return addresses[panel].write; }
  FLA_DEVICE const Square& probes(int panel) const { return decayed[panel]; }
  FLA_DEVICE Accumulator decay(int c) const {
    return broadcast_columns(addresses[c / kSide].decay + c % kSide * 16);
  }
  FLA_DEVICE Accumulator weighted(const Accumulator& block, Span /*span*/, int /*i*/) const { return block; }

  // The two operands of a sum over tokens, as [y, token] and [channel, token]. Between them they hold the
  // decay.
  FLA_DEVICE OperandA<T> left(const Accumulator& block, Span /*span*/, int /*i*/) const {
    return to_a<T>(block);
  }
  FLA_DEVICE OperandB<T> right(const Square& panel, Span /*span*/, int c, int i) const {
    return panel.at[c][i].b<T>();
  }
};

template <class T, int kPanels>
struct TokenStage : StageBase<T, kPanels> {
  // In a sum over tokens the decay must go on one of the rounded operands. The rows cost less, but in fp16
  // small contents would then sink into the subnormals.
  static constexpr bool kDecaysRows = std::is_same_v<T, Bf16>;
  using Panel = Tile<T, kChunk, kChunk>;

  TokenDecays decays;
  Triangle weights;
  Panel x[kPanels], a[kPanels];

  static size_t bytes(bool /*with_probes*/) { return sizeof(TokenStage); }

  FLA_DEVICE void fetch_panels(const Problem& p, int64_t record, const TokenRange& tokens, int head) {
    fetch<kScanThreads>(decays, p.token_decays[record]);
    const GlobalMatrix all_x = p.x.tensor.tokens(tokens, head / p.x.group);
    const GlobalMatrix all_a = p.a.tensor.tokens(tokens, head / p.a.group);
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      load_tile<kScanThreads>(x[panel], all_x.from(0, kChunk * panel));
      if (p.x_weights != nullptr) load_tile<kScanThreads>(a[panel], all_a.from(0, kChunk * panel));
    }
  }

  FLA_DEVICE const Panel& read(int panel) const { return x[panel]; }
  FLA_DEVICE const Panel& write(int panel) const { return x[panel]; }
  FLA_DEVICE const Panel& probes(int panel) const { return a[panel]; }
  FLA_DEVICE Accumulator decay(int /*c*/) const {
    return by_row(decays.from_start[kChunk - 1], decays.from_start[kChunk - 1]);
  }
  FLA_DEVICE Accumulator weighted(const Accumulator& block, Span span, int i) const {
    return block * broadcast_columns((span == Span::kToEnd ? decays.to_end : decays.from_start) + 16 * i);
  }

  FLA_DEVICE OperandA<T> left(const Accumulator& block, Span span, int i) const {
    return to_a<T>(kDecaysRows ? weighted(block, span, i) : block);
  }
  FLA_DEVICE OperandB<T> right(const Panel& panel, Span span, int c, int i) const {
    if (kDecaysRows) return load_b_transposed(panel, 16 * i, 16 * c);
    return to_b(to_a<T>(weighted(to_accumulator(load_a_transposed(panel, 16 * i, 16 * c)), span, i)));
  }
};

}  // namespace fla_verify::gpu::chunked
