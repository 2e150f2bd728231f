// What a scan holds of one chunk in shared memory, for each way of factoring the gates. Both kinds give X+,
// X~ and Z as an operand times a factor for each token, of which one is trivial.
#pragma once

#include "gpu/recurrences/chunked/problem.cuh"
#include "gpu/recurrences/chunked/products.cuh"
#include "gpu/recurrences/chunked/roles.cuh"

namespace fla_verify::gpu::chunked {

// Of the tensors that a scan's stages are filled from, and of its reading.
struct ScanMaps {
  TensorMap x, a, rows, reading;

  template <class Stage, bool kReverse>
  static ScanMaps of(const Problem& p) {
    const auto map = [&](const GlobalTensor& tensor, bool used) {
      return used ? map_tensor(tensor, p.sequences) : TensorMap{};
    };
    return {map(p.x.tensor, Stage::kByToken), map(p.a.tensor, Stage::kByToken),
            map((kReverse ? p.b : p.y).tensor, true), map(p.along_x, !kReverse)};
  }
};

template <class T, int kTileCount>
struct ChannelStage {
  using Element = T;
  static constexpr int kTiles = kTileCount;
  static constexpr bool kByToken = false;
  static constexpr Over kOverChannels = Over::kRows, kOverTokens = Over::kColumns;

  TokenTile<T> rows[kMostConsumers];  // each consumer's channels of Y, or of B in reverse
  Addresses addresses[kTiles];
  Solver solver;
  float row_norms[kChunk];  // where `rows` are Oja's k or q, and have an l2 norm
  Triangle weights;
  Square decayed[kTiles];

  // A scan that does not read along x leaves the last two members out.
  static size_t bytes(bool with_probes) {
    return sizeof(ChannelStage) - (with_probes ? 0 : sizeof(Triangle) + sizeof(Square[kTiles]));
  }

  FLA_DEVICE void fetch_tiles(const Loads& loads, const Problem& p, int64_t record, const ScanMaps& /*maps*/,
                              const TileCoord& /*place*/) {
    loads.copy(addresses, p.addresses + record * kTiles, kTiles);
    if (p.x_weights != nullptr) loads.copy(decayed, p.decayed + record * kTiles, kTiles);
  }

  FLA_DEVICE const Square& read(int tile) const { return addresses[tile].read; }
  FLA_DEVICE const Square& write(int tile) const { return addresses[tile].write; }
  FLA_DEVICE const Square& probes(int tile) const { return decayed[tile]; }
  FLA_DEVICE Accumulator decay(int tile, int c) const {
    return broadcast_columns(addresses[tile].decay + 16 * c);
  }
  FLA_DEVICE Accumulator weighted(const Accumulator& block, TokenFactors::Use /*use*/, int /*i*/) const {
    return block;
  }
};

template <class T, int kTileCount>
struct TokenStage {
  using Element = T;
  static constexpr int kTiles = kTileCount;
  static constexpr bool kByToken = true;
  static constexpr Over kOverChannels = Over::kColumns, kOverTokens = Over::kRows;

  TokenTile<T> rows[kMostConsumers];
  TokenTile<T> x[kTiles], a[kTiles];
  Solver solver;
  Triangle weights;
  TokenFactors factors;

  static size_t bytes(bool /*with_probes*/) { return sizeof(TokenStage); }

  FLA_DEVICE void fetch_tiles(const Loads& loads, const Problem& p, int64_t record, const ScanMaps& maps,
                              const TileCoord& place) {
    loads.copy(&factors, p.token_factors + record);
    loads.load(x, p.x.tensor, maps.x, place);
    if (p.x_weights != nullptr) loads.load(a, p.a.tensor, maps.a, place);
  }

  FLA_DEVICE const TokenTile<T>& read(int tile) const { return x[tile]; }
  FLA_DEVICE const TokenTile<T>& write(int tile) const { return x[tile]; }
  FLA_DEVICE const TokenTile<T>& probes(int tile) const { return a[tile]; }
  FLA_DEVICE Accumulator decay(int /*tile*/, int /*c*/) const { return by_row(factors.decay, factors.decay); }
  FLA_DEVICE Accumulator weighted(const Accumulator& block, TokenFactors::Use use, int i) const {
    return block * broadcast_columns(factors.of[use] + 16 * i);
  }
};

// A TokenStage of a fused scan, whose members lie apart because they are replaced at different times.
struct TokenStageView {
  using Element = Bf16;
  using Tile = TokenTile<Bf16>;
  static constexpr int kTiles = 2;
  static constexpr bool kByToken = true;
  static constexpr Over kOverChannels = Over::kColumns, kOverTokens = Over::kRows;

  const Tile (&x)[kTiles], (&a)[kTiles];
  const Solver& solver;
  const Triangle& weights;
  const TokenFactors& factors;

  FLA_DEVICE const Tile& read(int tile) const { return x[tile]; }
  FLA_DEVICE const Tile& write(int tile) const { return x[tile]; }
  FLA_DEVICE const Tile& probes(int tile) const { return a[tile]; }
  FLA_DEVICE Accumulator decay(int /*tile*/, int /*c*/) const { return by_row(factors.decay, factors.decay); }
  FLA_DEVICE Accumulator weighted(const Accumulator& block, TokenFactors::Use use, int i) const {
    return block * broadcast_columns(factors.of[use] + 16 * i);
  }
};

template <class Stage>
size_t stage_bytes(bool with_probes) {
  return round_up(Stage::bytes(with_probes), kTileAlignment);
}

}  // namespace fla_verify::gpu::chunked
