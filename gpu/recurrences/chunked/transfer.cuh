// A warpgroup's copies between a chunk in global memory and shared memory. On sm_90a the copy engine makes
// those that it can, and ties them to an mbarrier. The others are cp.async or plain stores.
#pragma once

#include "gpu/device/bulk.cuh"
#include "gpu/device/tensor_map.cuh"
#include "gpu/recurrences/chunked/gate_tile.cuh"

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

template <class T, int kTiles>
FLA_DEVICE void load_unmapped(TokenTile<T> (&tiles)[kTiles], const GlobalTensor& tensor,
                              const TileCoord& place, int count) {
  load_tiles(tiles, place.in(tensor), count);
}

// A single gate, or none, is repeated for every channel.
FLA_DEVICE void load_unmapped(GateTile (&tiles)[1], const GlobalTensor& gates, const TileCoord& place,
                              int /*count*/) {
  if (gates.columns > 1) {
    load_gates(tiles[0], place.in(gates));
  } else {
    repeat_gates(tiles[0], gates.tokens(place.tokens, place.head));
  }
}

// One copy of these keeps a large kernel inside the instruction cache.
template <class Tiles>
FLA_OUTLINED void load_outlined(Tiles& tiles, const GlobalTensor& tensor, TileCoord place, int count) {
  load_unmapped(tiles, tensor, place, count);
}

template <class TileType>
FLA_DEVICE void store_unmapped(const TileType* tiles, const GlobalTensor& tensor, TileCoord place,
                               int count) {
#pragma unroll 1
  for (int n = 0; n < count; ++n, ++place.tile) store_swizzled(place.in(tensor), tiles[n]);
}

template <class TileType>
FLA_OUTLINED void store_outlined(const TileType* tiles, const GlobalTensor& tensor, TileCoord place,
                                 int count) {
  store_unmapped(tiles, tensor, place, count);
  publish_tiles();  // the copy engine may fill them next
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
  template <bool kOutlined = false, class TileType, int kTiles>
  FLA_DEVICE void load(TileType (&tiles)[kTiles], const GlobalTensor& tensor, const TensorMap& map,
                       const TileCoord& place, int count = kTiles) const {
    if (detail::load_boxes<kTiles>(tiles, map, place, count, barrier_)) return;
    if constexpr (kOutlined) {
      detail::load_outlined(tiles, tensor, place, count);
    } else {
      detail::load_unmapped(tiles, tensor, place, count);
    }
  }

  template <bool kOutlined = false, class T>
  FLA_DEVICE void load(TokenTile<T>& tile, const GlobalTensor& tensor, const TensorMap& map,
                       const TileCoord& place) const {
    load<kOutlined>(reinterpret_cast<TokenTile<Bf16>(&)[1]>(tile), tensor, map, place);
  }

  template <bool kOutlined = false>
  FLA_DEVICE void load(GateTile& tile, const GlobalTensor& gates, const TensorMap& map,
                       const TileCoord& place) const {
    if (arrives_narrow(gates)) {
      load<kOutlined>(tile.narrow<Bf16>(), gates, map, place);
    } else {
      load<kOutlined>(reinterpret_cast<GateTile(&)[1]>(tile), gates, map, place);
    }
  }

 protected:
  FLA_DEVICE uint64_t& barrier() const { return barrier_; }

 private:
  uint64_t& barrier_;
};

// The loads of a warpgroup that waits for them itself, together with the rest of its block.
class OwnLoads : public Loads {
 public:
  // A barrier must come before the first finish().
  explicit FLA_DEVICE OwnLoads(uint64_t& landed) : Loads(landed) {
#ifdef FLA_WGMMA
    if (thread_in_group() != 0) return;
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
    if (thread_in_group() == 0) arrive_mbarrier(barrier());
    wait_mbarrier(barrier(), phase_);
#endif
    phase_ ^= 1;
    sync_block();
  }

 private:
  int phase_ = 0;
};

// Starts writing `count` tiles that lie side by side. A barrier must separate it from their writers.
template <bool kOutlined = false, class TileType>
FLA_DEVICE void store_tiles(const TileType* tiles, const GlobalTensor& tensor, const TensorMap& map,
                            TileCoord place, int count = 1) {
  if (detail::store_boxes(tiles, map, place, count)) return;
  if constexpr (kOutlined) {
    detail::store_outlined(tiles, tensor, place, count);
  } else {
    detail::store_unmapped(tiles, tensor, place, count);
  }
}

// The same, to the workspace.
template <class Item>
FLA_DEVICE void store_copy(Item* target, const Item* source) {
  static_assert(sizeof(Item) % 16 == 0);
#ifdef FLA_WGMMA
  if (thread_in_group() != 0) return;
  publish_tiles();
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "n"(sizeof(Item))
               : "memory");
#else
  for (int i = thread_in_group(); i < int{sizeof(Item)} / 16; i += kWarpgroupSize)
    reinterpret_cast<uint4*>(target)[i] = reinterpret_cast<const uint4*>(source)[i];
#endif
}

// After it and a barrier, what was stored may be loaded again.
FLA_DEVICE void complete_stores() {
#ifdef FLA_WGMMA
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;" ::: "memory");
#endif
}

// After it and a barrier, the stored tiles may be filled again.
FLA_DEVICE void wait_stores() {
#ifdef FLA_WGMMA
  wait_box_stores();
#endif
}

}  // namespace fla_verify::gpu::chunked
