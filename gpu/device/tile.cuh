// Padded tiles in shared memory, and their transfer to and from global memory.
//
// A transfer moves 16 bytes at a time when the matrix is vectorized and has the tile's type. Otherwise it
// goes element by element and converts, so every caller takes every layout and every float type.
#pragma once

#include "gpu/device/global.cuh"

namespace fla_verify::gpu {

// Rows are padded by 16 bytes, which keeps load_matrices free of bank conflicts. An fp32 tile that is
// accessed in accumulator layout is better with kPadding = 8.
template <class T, int kTileRows, int kTileColumns, int kPadding = 16 / sizeof(T)>
struct alignas(16) Tile {
  using Element = T;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kPitch = kColumns + kPadding;
  static constexpr int kVector = 16 / sizeof(T);  // elements in 16 bytes
  static_assert(kColumns % kVector == 0 && kPitch % kVector == 0);

  T elements[kRows * kPitch];

  FLA_DEVICE T* at(int row, int column) { return elements + row * kPitch + column; }
  FLA_DEVICE const T* at(int row, int column) const { return elements + row * kPitch + column; }
  FLA_DEVICE T& operator()(int row, int column) { return *at(row, column); }
  FLA_DEVICE const T& operator()(int row, int column) const { return *at(row, column); }
};

struct TileShape {
  int rows, columns, pitch;
};

template <class T>
FLA_OUTLINED void load_elements(T* tile, TileShape shape, GlobalMatrix source, int thread, int threads) {
  for (int i = thread; i < shape.rows * shape.columns; i += threads) {
    const int row = i / shape.columns, column = i % shape.columns;
    tile[row * shape.pitch + column] = from_float<T>(source.load(row, column));
  }
}

template <class T>
FLA_OUTLINED void store_elements(GlobalMatrix target, const T* tile, TileShape shape, int thread,
                                 int threads) {
  for (int i = thread; i < shape.rows * shape.columns; i += threads) {
    const int row = i / shape.columns, column = i % shape.columns;
    target.store(row, column, to_float(tile[row * shape.pitch + column]));
  }
}

// Eight 16-bit elements as floats, and back.
FLA_DEVICE void widen(float* values, const uint4& vector, DType dtype) {
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = dtype == DType::kBf16 ? unpack<Bf16>(pairs[i]) : unpack<Fp16>(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

FLA_DEVICE uint4 narrow(const float* x, DType dtype) {
  const auto pair = [&](int i) {
    return dtype == DType::kBf16 ? pack<Bf16>(x[i], x[i + 1]) : pack<Fp16>(x[i], x[i + 1]);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// A vectorized 16-bit source whose width is a multiple of 8, to an fp32 tile.
FLA_OUTLINED void load_widened(float* tile, TileShape shape, GlobalMatrix source, int thread, int threads) {
  const int per_row = shape.columns / 8;
  const auto* data = reinterpret_cast<const uint16_t*>(source.data);
  for (int i = thread; i < shape.rows * per_row; i += threads) {
    const int row = i / per_row, column = i % per_row * 8;
    float x[8] = {};
    if (source.contains(row, column))
      widen(x, as_vector<uint4>(data + row * source.row_stride + column), source.dtype);
    as_vector<float4>(tile + row * shape.pitch + column) = {x[0], x[1], x[2], x[3]};
    as_vector<float4>(tile + row * shape.pitch + column + 4) = {x[4], x[5], x[6], x[7]};
  }
}

// An fp32 tile to a vectorized 16-bit target whose width is a multiple of 8.
FLA_OUTLINED void store_narrowed(GlobalMatrix target, const float* tile, TileShape shape, int thread,
                                 int threads) {
  const int per_row = min(shape.columns, target.columns) / 8, rows = min(shape.rows, target.rows);
  for (int i = thread; per_row > 0 && i < rows * per_row; i += threads) {
    const int row = i / per_row, column = i % per_row * 8;
    const float4 a = as_vector<float4>(tile + row * shape.pitch + column);
    const float4 b = as_vector<float4>(tile + row * shape.pitch + column + 4);
    const float x[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    as_vector<uint4>(reinterpret_cast<uint16_t*>(target.data) + row * target.row_stride + column) =
        narrow(x, target.dtype);
  }
}

// Calls visit(row, column) for this thread's share of a tile's 16-byte vectors.
template <int kThreads, class TileType, class Visit>
FLA_DEVICE void for_each_vector(int thread, Visit visit) {
  constexpr unsigned kPerRow = TileType::kColumns / TileType::kVector;
  constexpr int kCount = TileType::kRows * kPerRow;
  const auto first = static_cast<unsigned>(thread);
#pragma unroll
  for (int step = 0; step < kCount; step += kThreads) {
    if (step + kThreads > kCount && step + thread >= kCount) break;
    if constexpr (kThreads % kPerRow == 0) {
      visit(static_cast<int>(first / kPerRow + step / kPerRow),
            static_cast<int>(first % kPerRow) * TileType::kVector);
    } else {
      visit(static_cast<int>((first + step) / kPerRow),
            static_cast<int>((first + step) % kPerRow) * TileType::kVector);
    }
  }
}

// Starts filling the whole tile from the top left of `source`, with zeros beyond its edges. kThreads threads
// call it, numbered by `thread`. Read the tile after commit_copies, wait_copies and a barrier.
template <int kThreads, class TileType>
FLA_DEVICE void load_tile(TileType& tile, const GlobalMatrix& source, int thread = thread_index()) {
  using T = typename TileType::Element;
  if constexpr (std::is_same_v<T, float> && TileType::kColumns % 8 == 0) {
    if (source.vectorized && source.dtype != DType::kFp32 && source.columns % 8 == 0) {
      load_widened(tile.elements, {TileType::kRows, TileType::kColumns, TileType::kPitch}, source, thread,
                   kThreads);
      return;
    }
  }
  if (!source.vectorized || source.dtype != kDTypeOf<T>) {
    load_elements(tile.elements, {TileType::kRows, TileType::kColumns, TileType::kPitch}, source, thread,
                  kThreads);
    return;
  }
  const T* data = reinterpret_cast<const T*>(source.data);
  if (source.columns >= TileType::kColumns || source.columns % TileType::kVector == 0) {
    for_each_vector<kThreads, TileType>(thread, [&](int row, int column) {
      copy_async(tile.at(row, column), data + row * source.row_stride + column,
                 source.contains(row, column) ? 16 : 0);
    });
    return;
  }
  constexpr int kPerRow = TileType::kColumns / TileType::kVector;
#pragma unroll 1
  for (int i = thread; i < TileType::kRows * kPerRow; i += kThreads) {
    const int row = i / kPerRow, column = i % kPerRow * TileType::kVector;
    if (source.contains(row, column)) {
      const int count = min(source.columns - column, int{TileType::kVector});
      copy_async(tile.at(row, column), data + row * source.row_stride + column, count * int{sizeof(T)});
    } else {
      as_vector<uint4>(tile.at(row, column)) = uint4{0, 0, 0, 0};
    }
  }
}

// Writes the part of the tile that lies inside `target`. A barrier must separate it from the tile's writers.
template <int kThreads, class TileType>
FLA_DEVICE void store_tile(const GlobalMatrix& target, const TileType& tile, int thread = thread_index()) {
  using T = typename TileType::Element;
  if constexpr (std::is_same_v<T, float> && TileType::kColumns % 8 == 0) {
    if (target.vectorized && target.dtype != DType::kFp32 && target.columns % 8 == 0) {
      store_narrowed(target, tile.elements, {TileType::kRows, TileType::kColumns, TileType::kPitch}, thread,
                     kThreads);
      return;
    }
  }
  if (!target.vectorized || target.dtype != kDTypeOf<T> || target.columns % TileType::kVector != 0) {
    store_elements(target, tile.elements, {TileType::kRows, TileType::kColumns, TileType::kPitch}, thread,
                   kThreads);
    return;
  }
  T* data = reinterpret_cast<T*>(target.data);
  for_each_vector<kThreads, TileType>(thread, [&](int row, int column) {
    if (!target.contains(row, column)) return;
    as_vector<uint4>(data + row * target.row_stride + column) = as_vector<uint4>(tile.at(row, column));
  });
}

}  // namespace fla_verify::gpu
