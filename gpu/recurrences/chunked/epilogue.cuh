// The epilogue: a result is rounded into a tile, which the warpgroup then stores.
//
// dq and dk may be unfinished there, with an l2 norm's backward or a group's sum still to come, and then can
// be far larger than they end up. fp16 lacks the range for that, so the host gives such a tensor the type
// fp32, and it goes straight between registers and global memory.
#pragma once

#include "gpu/device/rows.cuh"
#include "gpu/device/scaling.cuh"
#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {

template <class T>
FLA_DEVICE bool bypasses_tiles(const GlobalTensor& result) {
  return kNeedsScaling<T> && result.dtype == DType::kFp32;
}

// One tile of a result. `place` is a function, so that the TileCoord takes registers only where it is used.
template <class T, class Place>
class Epilogue {
 public:
  FLA_DEVICE Epilogue(TokenTile<T>& tile, const GlobalTensor& tensor, Place place)
      : tile_(tile), tensor_(tensor), place_(place) {}

  // The block at (row, column), as [token, channel] or transposed.
  template <bool kTransposed = false>
  FLA_DEVICE void put(int row, int column, const Accumulator& block) const {
    if (!bypasses_tiles<T>(tensor_)) {
      put_block<kTransposed>(tile_, row, column, to_a<T>(block));
    } else {
      store_wide<kTransposed>(place_(), 16 * row, 16 * column, block);
    }
  }

 private:
  // As store_rows, in fewer instructions, since the workspace's rows are whole runs of 8 floats.
  template <bool kTransposed>
  FLA_DEVICE void store_wide(const TileCoord& place, int token, int channel, const Accumulator& block) const {
    const int row = pinned(lane_index()) / 4, column = pinned(lane_index()) % 4 * 2;
    token += kTransposed ? column : row;
    channel += kChunk * place.tile;
    if (channel >= tensor_.columns) return;
    const int64_t* strides = tensor_.strides;
    float* first = reinterpret_cast<float*>(tensor_.data) +
                   (place.tokens.batch * strides[0] + (place.tokens.begin + token) * strides[1] +
                    (place.head * strides[2] + channel + (kTransposed ? row : column)));
#pragma unroll
    for (int e = 0; e < Accumulator::kSize; ++e) {
      const int down = 8 * row_half(e), right = e % 2 + e / 4 * 8;
      const int tokens = kTransposed ? right : down, channels = kTransposed ? down : right;
      if (tokens < place.tokens.length - token && (channels < 8 || channel + 8 < tensor_.columns))
        first[tokens * strides[1] + channels] = block.x[e];
    }
  }

  TokenTile<T>& tile_;
  const GlobalTensor& tensor_;
  Place place_;
};

// As store_tiles, for tiles that Epilogue::put has filled.
template <bool kOutlined = false, class T>
FLA_DEVICE void store_results(const TokenTile<T>* tiles, const GlobalTensor& tensor, const TensorMap& map,
                              const TileCoord& place, int count = 1) {
  if (!bypasses_tiles<T>(tensor)) store_tiles<kOutlined>(tiles, tensor, map, place, count);
}

}  // namespace fla_verify::gpu::chunked
