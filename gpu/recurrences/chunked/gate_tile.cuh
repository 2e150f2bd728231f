// One chunk of 64 channels of gates in shared memory, in fp32, as [token, channel]. Each half of the channels
// is swizzled as a TokenTile is. That is how the copy engine leaves them, and neither a row nor a transposed
// block then has bank conflicts.
#pragma once

#include "gpu/recurrences/chunked/token_tile.cuh"

namespace fla_verify::gpu::chunked {

struct alignas(16) GateTile {
  static constexpr int kHalf = kChunk / 2;
  float elements[2 * kChunk * kHalf];

  // `block` counts 8 tokens, within which the swizzle repeats.
  FLA_DEVICE float* at(int token, int channel, int block = 0) const {
    const unsigned c = channel;
    return const_cast<float*>(elements) +
           (c / kHalf * kChunk * kHalf + token * kHalf + (c % kHalf ^ (token & 7) * 4)) + block * 8 * kHalf;
  }

  // This lane's element `e` of the transpose of block (row, column).
  FLA_DEVICE float& transposed(int row, int column, int e) const {
    return *at(Accumulator::column(e % 4), 16 * column + Accumulator::row(e), 2 * row + e / 4);
  }
};

namespace detail {

// Calls visit(token, channel) for this thread's share of a tile's runs of kRun channels.
template <int kRun, int kUnroll, class Visit>
FLA_DEVICE void for_each_run(Visit visit) {
  constexpr int kPerRow = kChunk / kRun, kRowStep = kWarpgroupSize / kPerRow;
  const int thread = thread_in_group();
#pragma unroll kUnroll
  for (int step = 0; step < kChunk; step += kRowStep) visit(step + thread / kPerRow, thread % kPerRow * kRun);
}

}  // namespace detail

// As load_tiles, from any float type.
FLA_DEVICE void load_gates(GateTile& tile, const GlobalMatrix& source) {
  if (source.vectorized && source.dtype == DType::kFp32) {
    detail::for_each_run<4, 2>([&](int token, int channel) {
      const int count = token < source.rows ? min(source.columns - channel, 4) : 0;
      copy_async(tile.at(token, channel),
                 reinterpret_cast<const float*>(source.data) + token * source.row_stride + channel,
                 count > 0 ? 4 * count : 0);
    });
  } else if (has_whole_vectors(source)) {
    uint4 vectors[kSide] = {};  // all on their way at once
    int n = 0;
    detail::for_each_run<8, kSide>([&](int token, int channel) {
      const auto* data = reinterpret_cast<const uint16_t*>(source.data) + token * source.row_stride + channel;
      if (source.contains(token, channel)) vectors[n] = as_vector<uint4>(data);
      ++n;
    });
    n = 0;
    detail::for_each_run<8, kSide>([&](int token, int channel) {
      float x[8];
      widen(x, vectors[n++], source.dtype);
      as_vector<float4>(tile.at(token, channel)) = {x[0], x[1], x[2], x[3]};
      as_vector<float4>(tile.at(token, channel + 4)) = {x[4], x[5], x[6], x[7]};
    });
  } else {
    detail::for_each_run<1, 4>(
        [&](int token, int channel) { *tile.at(token, channel) = source.load(token, channel); });
  }
}

// Gives every channel the first column of `source`.
FLA_DEVICE void repeat_gates(GateTile& tile, const GlobalMatrix& source) {
  const int token = thread_in_group() % kChunk, first = thread_in_group() / kChunk * GateTile::kHalf;
  const float gate = source.load(token);
#pragma unroll
  for (int c = 0; c < GateTile::kHalf; c += 4)
    as_vector<float4>(tile.at(token, first + c)) = {gate, gate, gate, gate};
}

// A warpgroup writes the part of a tile that lies inside `target`, in the target's type.
FLA_DEVICE void store_swizzled(const GlobalMatrix& target, const GateTile& tile) {
  if (!has_whole_vectors(target)) {
    detail::for_each_run<1, 1>(
        [&](int token, int channel) { target.store(token, channel, *tile.at(token, channel)); });
    return;
  }
  detail::for_each_run<8, 1>([&](int token, int channel) {
    if (!target.contains(token, channel)) return;
    const float4 a = as_vector<float4>(tile.at(token, channel)),
                 b = as_vector<float4>(tile.at(token, channel + 4));
    char* data = target.from(token, channel).data;
    if (target.dtype == DType::kFp32) {
      as_vector<float4>(data) = a;
      as_vector<float4>(data + sizeof(a)) = b;
    } else {
      const float x[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      as_vector<uint4>(data) = narrow(x, target.dtype);
    }
  });
}

}  // namespace fla_verify::gpu::chunked
