// What a scan holds of one chunk in shared memory, for each way of factoring the gates. Both kinds give X+,
// X~ and Z as an operand times a factor for each token, of which one is trivial.
#pragma once

#include "gpu/chunked/problem.cuh"
#include "gpu/chunked/products.cuh"
#include "gpu/chunked/roles.cuh"

namespace fla_verify::gpu::chunked {

// Which decay of a token is meant: exp(G), or exp(G_last - G).
enum class Span { kFromStart, kToEnd };

// Of the tensors that a scan's stages are filled from, and of its reading.
struct ScanMaps {
  PanelMap x, a, rows, reading;
};

template <class T, int kPanelCount>
struct ChannelStage {
  using Element = T;
  static constexpr int kPanels = kPanelCount;
  static constexpr bool kByToken = false;
  static constexpr Over kOverChannels = Over::kRows, kOverTokens = Over::kColumns;

  TokenPanel<T> rows[kMostReaders];  // each reader's channels of Y, or of B in reverse
  Addresses addresses[kPanels];
  Solver solver;
  Triangle weights;
  Square decayed[kPanels];

  // A scan that does not read along x leaves the last two members out.
  static size_t bytes(bool with_probes) {
    return sizeof(ChannelStage) - (with_probes ? 0 : sizeof(Triangle) + sizeof(Square[kPanels]));
  }

  FLA_DEVICE void fetch_panels(const Loads& loads, const Problem& p, int64_t record,
                               const ScanMaps& /*maps*/, const PanelPlace& /*place*/) {
    loads.copy(addresses, p.addresses + record * kPanels, kPanels);
    if (p.x_weights != nullptr) loads.copy(decayed, p.decayed + record * kPanels, kPanels);
  }

  FLA_DEVICE const Square& read(int panel) const { return addresses[panel].read; }
  FLA_DEVICE const Square& write(int panel) const { return addresses[panel].write; }
  FLA_DEVICE const Square& probes(int panel) const { return decayed[panel]; }
  FLA_DEVICE Accumulator decay(int panel, int c) const {
    return broadcast_columns(addresses[panel].decay + 16 * c);
  }
  FLA_DEVICE Accumulator weighted(const Accumulator& block, Span /*span*/, int /*i*/) const { return block; }
};

template <class T, int kPanelCount>
struct TokenStage {
  using Element = T;
  static constexpr int kPanels = kPanelCount;
  static constexpr bool kByToken = true;
  static constexpr Over kOverChannels = Over::kColumns, kOverTokens = Over::kRows;

  TokenPanel<T> rows[kMostReaders];
  TokenPanel<T> x[kPanels], a[kPanels];
  Solver solver;
  Triangle weights;
  TokenDecays decays;

  static size_t bytes(bool /*with_probes*/) { return sizeof(TokenStage); }

  FLA_DEVICE void fetch_panels(const Loads& loads, const Problem& p, int64_t record,
                               const ScanMaps& maps, const PanelPlace& place) {
    loads.copy(&decays, p.token_decays + record);
    loads.load(x, p.x.tensor, maps.x, place);
    if (p.x_weights != nullptr) loads.load(a, p.a.tensor, maps.a, place);
  }

  FLA_DEVICE const TokenPanel<T>& read(int panel) const { return x[panel]; }
  FLA_DEVICE const TokenPanel<T>& write(int panel) const { return x[panel]; }
  FLA_DEVICE const TokenPanel<T>& probes(int panel) const { return a[panel]; }
  FLA_DEVICE Accumulator decay(int /*panel*/, int /*c*/) const {
    return by_row(decays.from_start[kChunk - 1], decays.from_start[kChunk - 1]);
  }
  FLA_DEVICE Accumulator weighted(const Accumulator& block, Span span, int i) const {
    return block * broadcast_columns((span == Span::kToEnd ? decays.to_end : decays.from_start) + 16 * i);
  }
};

}  // namespace fla_verify::gpu::chunked
