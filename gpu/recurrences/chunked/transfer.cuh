// A warpgroup's copies between a chunk in global memory and shared memory. On sm_90a the copy engine makes
// those that it can, and ties them to an mbarrier. The others are cp.async or plain stores.
#pragma once

#include "gpu/device/bulk.cuh"
#include "gpu/recurrences/chunked/gate_tile.cuh"
#include "gpu/recurrences/chunked/tensor_map.cuh"

namespace fla_verify::gpu::chunked {

namespace detail {

// The engine moves boxes of 64 tokens and 128 bytes.
inline constexpr int kBoxBytes = 128 * kChunk;

template <class TileType>
inline constexpr int kBoxes = sizeof(TileType) / kBoxBytes;

// These two return whether the engine takes the copy.
template <int kMostTiles, class TileType>
FLA_DEVICE bool load_boxes([[maybe_unused]] TileType* tiles, [[maybe_unused]] const TensorMap& map,
                           [[maybe_unused]] const TileCoord& place, [[maybe_unused]] int count,
                           [[maybe_unused]] uint64_t& barrier) {
#ifdef FLA_WGMMA
  if (!map.usable || !place.is_whole_chunk()) return false;
  if (thread_in_group() != 0) return true;
  expect_bytes(barrier, count * sizeof(TileType));
#pragma unroll
  for (int n = 0; n < kMostTiles * kBoxes<TileType>; ++n) {
    if (n >= count * kBoxes<TileType>) break;
    load_box(shared_address(tiles) + n * kBoxBytes, &map,
             {kChunk * place.tile + kChunk / kBoxes<TileType> * n, place.head, place.tokens.begin,
              place.tokens.batch},
             barrier);
  }
  return true;
#else
  return false;
#endif
}

template <class TileType>
FLA_DEVICE bool store_boxes([[maybe_unused]] const TileType* tiles, [[maybe_unused]] const TensorMap& map,
                            [[maybe_unused]] const TileCoord& place, [[maybe_unused]] int count) {
#ifdef FLA_WGMMA
  if (!map.usable || !place.is_whole_chunk()) return false;
  if (thread_in_group() != 0) return true;
  publish_tiles();
#pragma unroll 1
  for (int n = 0; n < count * kBoxes<TileType>; ++n) {
    store_box(shared_address(tiles) + n * kBoxBytes, &map,
              {kChunk * place.tile + kChunk / kBoxes<TileType> * n, place.head, place.tokens.begin,
               place.tokens.batch});
  }
  return true;
#else
  return false;
#endif
}

}  // namespace detail

// Starts loads that end on one mbarrier.
class Loads {
 public:
  explicit FLA_DEVICE Loads(uint64_t& landed) : barrier_(landed) {}

  // From the workspace.
  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) const {
    static_assert(sizeof(Item) % 16 == 0);
#ifdef FLA_WGMMA
    if (thread_in_group() == 0) copy_bulk(target, source, count * sizeof(Item), barrier_);
#else
    for (int byte = 16 * thread_in_group(); byte < count * int{sizeof(Item)}; byte += 16 * kWarpgroupSize) {
      copy_async(reinterpret_cast<char*>(target) + byte, reinterpret_cast<const char*>(source) + byte);
    }
#endif
  }

  // Tiles side by side, from a caller's tensor.
  template <class T, int kTiles>
  FLA_DEVICE void load(TokenTile<T> (&tiles)[kTiles], const GlobalTensor& tensor, const TensorMap& map,
                       const TileCoord& place, int count = kTiles) const {
    if (!detail::load_boxes<kTiles>(tiles, map, place, count, barrier_))
      load_tiles(tiles, place.in(tensor), count);
  }

  template <class T>
  FLA_DEVICE void load(TokenTile<T>& tile, const GlobalTensor& tensor, const TensorMap& map,
                       const TileCoord& place) const {
    load(reinterpret_cast<TokenTile<T>(&)[1]>(tile), tensor, map, place);
  }

  // A single gate, or none, is repeated for every channel.
  FLA_DEVICE void load(GateTile& tile, const GlobalTensor& gates, const TensorMap& map,
                       const TileCoord& place) const {
    if (detail::load_boxes<1>(&tile, map, place, 1, barrier_)) return;
    if (gates.columns > 1) {
      load_gates(tile, place.in(gates));
    } else {
      repeat_gates(tile, gates.tokens(place.tokens, place.head));
    }
  }

 protected:
  FLA_DEVICE uint64_t& barrier() const { return barrier_; }

 private:
  uint64_t& barrier_;
};

// The loads of a block that is one warpgroup, and waits for them itself.
class OwnLoads : public Loads {
 public:
  // A barrier must come before the first finish().
  explicit FLA_DEVICE OwnLoads(uint64_t& landed) : Loads(landed) {
#ifdef FLA_WGMMA
    if (thread_index() != 0) return;
    init_mbarrier(landed, 1);
    publish_tiles();
#endif
  }

  // Waits for all that were started, and is a barrier.
  FLA_DEVICE void finish() {
    commit_copies();
    wait_copies();
    finish_earlier();
  }

  // The same, if another's finish() has come since they were started. It leaves later loads on their way.
  FLA_DEVICE void finish_earlier() {
#ifdef FLA_WGMMA
    if (thread_index() == 0) arrive_mbarrier(barrier());
    wait_mbarrier(barrier(), phase_);
#endif
    phase_ ^= 1;
    sync_block();
  }

 private:
  int phase_ = 0;
};

// Starts writing `count` tiles that lie side by side. A barrier must separate it from their writers.
template <class TileType>
FLA_DEVICE void store_tiles(const TileType* tiles, const GlobalTensor& tensor, const TensorMap& map,
                            TileCoord place, int count = 1) {
  if (detail::store_boxes(tiles, map, place, count)) return;
#pragma unroll 1
  for (int n = 0; n < count; ++n, ++place.tile) store_swizzled(place.in(tensor), tiles[n]);
}

// After it and a barrier, the stored tiles may be filled again.
FLA_DEVICE void wait_stores() {
#ifdef FLA_WGMMA
  wait_box_stores();
#endif
}

}  // namespace fla_verify::gpu::chunked
