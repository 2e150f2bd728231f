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

  // Where 16-bit gates arrive. gates.cuh reads them there, or widens them.
  template <class T>
  FLA_DEVICE TokenTile<T>& narrow() const {
    return *reinterpret_cast<TokenTile<T>*>(at(0, kHalf));
  }

  // The half that they leave free.
  template <class T>
  FLA_DEVICE TokenTile<T>& front() const {
    return *reinterpret_cast<TokenTile<T>*>(at(0, 0));
  }

  // The transpose of block (row, column), of gates that are stored as T.
  template <class T>
  FLA_DEVICE Accumulator get_transposed(int row, int column) const {
    if constexpr (std::is_same_v<T, float>) {
      Accumulator block;
#pragma unroll
      for (int e = 0; e < Accumulator::kSize; ++e) block.x[e] = transposed(row, column, e);
      return block;
    } else {
      return to_accumulator(get_block<true>(narrow<T>(), row, column));
    }
  }

  template <class T>
  FLA_DEVICE void put_transposed(int row, int column, const Accumulator& block) {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int e = 0; e < Accumulator::kSize; ++e) transposed(row, column, e) = block.x[e];
    } else {
      put_block<true>(narrow<T>(), row, column, to_a<T>(block));
    }
  }

 private:
  FLA_DEVICE float& transposed(int row, int column, int e) const {
    return *at(Accumulator::column(e % 4), 16 * column + Accumulator::row(e), 2 * row + e / 4);
  }
};

FLA_HOST_DEVICE bool arrives_narrow(const GlobalTensor& gates) {
  return gates.columns > 1 && gates.dtype != DType::kFp32;
}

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

// As load_tiles, from fp32.
FLA_DEVICE void load_gates(GateTile& tile, const GlobalMatrix& source) {
  if (source.vectorized) {
    detail::for_each_run<4, 2>([&](int token, int channel) {
      const int count = token < source.rows ? min(source.columns - channel, 4) : 0;
      copy_async(tile.at(token, channel),
                 reinterpret_cast<const float*>(source.data) + token * source.row_stride + channel,
                 count > 0 ? 4 * count : 0);
    });
  } else {
    detail::for_each_run<1, 2>(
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

// A warpgroup writes the part of a tile that lies inside `target`.
FLA_DEVICE void store_swizzled(const GlobalMatrix& target, const GateTile& tile) {
  if (has_whole_vectors(target)) {
    detail::for_each_run<4, 1>([&](int token, int channel) {
      if (target.contains(token, channel))
        as_vector<float4>(target.from(token, channel).data) = as_vector<float4>(tile.at(token, channel));
    });
  } else {
    detail::for_each_run<1, 1>(
        [&](int token, int channel) { target.store(token, channel, *tile.at(token, channel)); });
  }
}

}  // namespace fla_verify::gpu::chunked
