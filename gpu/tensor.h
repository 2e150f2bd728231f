// What every kernel's arguments are made of: views of the caller's device memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

struct CUstream_st;

namespace fla_verify::gpu {

using Stream = CUstream_st*;  // cudaStream_t

enum class DType : int32_t { kBf16, kFp16, kFp32, kInt32, kInt64 };

constexpr int element_bytes(DType dtype) {
  return dtype == DType::kBf16 || dtype == DType::kFp16 ? 2 : dtype == DType::kInt64 ? 8 : 4;
}

// A strided view. Axes are in the order of docs/operators.md, and strides count elements. Any strides and any
// pointer aligned to its element work; contiguous rows on 16-byte boundaries are the fast case. A view of
// rank 0, as default-constructed, is an absent tensor.
template <class Pointer>
struct TensorView {
  static constexpr int kMaxRank = 4;

  Pointer data = nullptr;
  DType dtype = DType::kFp32;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  explicit operator bool() const { return rank != 0; }

  // An Output may be passed as an Input.
  template <class Other>
    requires std::is_same_v<Other, const void*>
  operator TensorView<Other>() const {
    return {data, dtype, rank, shape, strides};
  }
};

using Input = TensorView<const void*>;
using Output = TensorView<void*>;

// A view of densely packed elements, last axis contiguous.
Input dense(const void* data, DType dtype, std::initializer_list<int64_t> shape);
Output dense(void* data, DType dtype, std::initializer_list<int64_t> shape);

// Device memory that a call may use as it likes, aligned to 256 bytes. It need not be cleared.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

}  // namespace fla_verify::gpu
