// As store_tiles, but the tiles are added to what the tensor holds. The tensor has whole vectors.
#pragma once

#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {

namespace detail {

FLA_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  const float2 x = unpack<Bf16>(a), y = unpack<Bf16>(b);
  return pack<Bf16>(x.x + y.x, x.y + y.y);
}

FLA_DEVICE void add_swizzled(const GlobalMatrix& target, const TokenTile<Bf16>& tile) {
  constexpr int kRowStep = kWarpgroupSize / 8;
  const int thread = thread_in_group(), column = thread % 8 * 8;
#pragma unroll 1
  for (int row = thread / 8; target.contains(row, column); row += kRowStep) {
    uint4& stored = as_vector<uint4>(reinterpret_cast<Bf16*>(target.data) + target.offset(row, column));
    const uint4 a = stored, b = as_vector<uint4>(tile.at(row, column));
    stored = {add_pairs(a.x, b.x), add_pairs(a.y, b.y), add_pairs(a.z, b.z), add_pairs(a.w, b.w)};
  }
}

}  // namespace detail

FLA_DEVICE void add_tiles(const TokenTile<Bf16>* tiles, const GlobalTensor& tensor,
                          [[maybe_unused]] const TensorMap& map, TileCoord place, int count) {
#pragma unroll 1
  for (int n = 0; n < count; ++n, ++place.tile) {
#ifdef FLA_WGMMA
    if (map.usable && place.is_whole_chunk()) {
      if (thread_in_group() != 0) return;
      publish_tiles();
      asm volatile(
          "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::
              "r"(shared_address(tiles + n)),
          "l"(&map), "r"(kChunk * place.tile), "r"(place.head), "r"(place.tokens.begin),
          "r"(place.tokens.batch)
          : "memory");
      continue;
    }
#endif
    detail::add_swizzled(place.in(tensor), tiles[n]);
  }
}

}  // namespace fla_verify::gpu::chunked
