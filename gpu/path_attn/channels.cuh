// How the decode step reads and writes tokens, in any float type and layout.
#pragma once

#include <utility>

#include "gpu/device/global.cuh"

namespace fla_verify::gpu::path_attention {

inline constexpr int kChannels = 8;

// Loads that do not wait for each other. What lies outside the matrix is zero.
template <int kCount, class Position>
FLA_DEVICE void load_several(float (&values)[kCount], const GlobalMatrix& source, Position position) {
  with_type(source.dtype, [&]<class T>(T) {
    T stored[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [row, column] = position(i);
      if (source.contains(row, column))
        stored[i] = reinterpret_cast<const T*>(source.data)[source.offset(row, column)];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = to_float(stored[i]);
  });
}

// One warp copies the new token's row of a tensor to shared memory.
template <int kWidth>
FLA_DEVICE void stage_row(float (&target)[kWidth], const GlobalMatrix& source) {
  float values[kWidth / kWarpSize];
  load_several(values, source, [](int i) { return std::pair{0, i * kWarpSize + lane_index()}; });
#pragma unroll
  for (int i = 0; i < kWidth / kWarpSize; ++i) target[i * kWarpSize + lane_index()] = values[i];
}

// A lane's part of one token.
template <int kTokenLanes>
struct Channels {
  float x[kChannels];

  static FLA_DEVICE int first() { return thread_index() % kTokenLanes * kChannels; }

  static FLA_DEVICE Channels from(const float* row) {
    const float4 a = as_vector<float4>(row + first()), b = as_vector<float4>(row + first() + 4);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  static FLA_DEVICE bool in_vectors(const GlobalMatrix& matrix) {
    return matrix.vectorized && matrix.columns % kChannels == 0;
  }

  // These two need in_vectors.
  template <class T>
  FLA_DEVICE void load(const GlobalMatrix& source, int row) {
    uint4 vectors[sizeof(T) / 2] = {};
    const T* data = reinterpret_cast<const T*>(source.data) + row * source.row_stride + first();
#pragma unroll
    for (int i = 0; i < int{sizeof(T)} / 2; ++i) {
      if (source.contains(row, first())) vectors[i] = as_vector<uint4>(data + 4 * i);
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x[i] = to_float(reinterpret_cast<const T*>(vectors)[i]);
  }

  template <class T>
  FLA_DEVICE void store(const GlobalMatrix& target, int row) const {
    if (!target.contains(row, first())) return;
    T* data = reinterpret_cast<T*>(target.data) + row * target.row_stride + first();
    if constexpr (std::is_same_v<T, float>) {
      as_vector<float4>(data) = {x[0], x[1], x[2], x[3]};
      as_vector<float4>(data + 4) = {x[4], x[5], x[6], x[7]};
    } else {
      as_vector<uint4>(data) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]),
                                pack<T>(x[6], x[7])};
    }
  }

  static FLA_OUTLINED Channels gather(GlobalMatrix source, int row) {
    Channels channels;
    for (int i = 0; i < kChannels; ++i) channels.x[i] = source.load(row, first() + i);
    return channels;
  }

  static FLA_OUTLINED void scatter(GlobalMatrix target, int row, Channels channels) {
    for (int i = 0; i < kChannels; ++i) target.store(row, first() + i, channels.x[i]);
  }

  FLA_DEVICE float dot(const Channels& other) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum += x[i] * other.x[i];
    return warp_sum<kTokenLanes>(sum);
  }

  FLA_DEVICE void add(float factor, const Channels& other) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x[i] += factor * other.x[i];
  }
};

}  // namespace fla_verify::gpu::path_attention
