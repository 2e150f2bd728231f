// Tensors as kernels see them: any float type, any strides, 64-bit offsets.
#pragma once

#include "gpu/device/numeric.cuh"

namespace fla_verify::gpu {

// A strided matrix in global memory, such as the tokens of one head. Outside `rows` x `columns`, which may be
// negative, it reads as zero and ignores writes.
struct GlobalMatrix {
  char* data;
  int64_t row_stride, column_stride;  // in elements
  int rows, columns;
  DType dtype;
  bool vectorized;  // every row is contiguous and starts on a 16-byte boundary

  FLA_DEVICE bool contains(int row, int column) const { return row < rows && column < columns; }
  FLA_DEVICE int64_t offset(int row, int column) const { return row * row_stride + column * column_stride; }

  FLA_DEVICE float load(int row, int column = 0) const {
    return contains(row, column) ? load_float(data, dtype, offset(row, column)) : 0.0F;
  }

  FLA_DEVICE void store(int row, int column, float x) const {
    if (contains(row, column)) store_float(data, dtype, offset(row, column), x);
  }

  // The part from (row, column) on. `column` must be a multiple of 8, which keeps the alignment.
  FLA_DEVICE GlobalMatrix from(int row, int column = 0) const {
    GlobalMatrix part = *this;
    part.data += offset(row, column) * element_bytes(dtype);
    part.rows -= row;
    part.columns -= column;
    return part;
  }
};

// A dense matrix in a workspace, whose rows are `pitch` elements apart and aligned to 16 bytes.
template <class T>
FLA_DEVICE GlobalMatrix dense_matrix(const T* data, int rows, int columns, int64_t pitch) {
  return {reinterpret_cast<char*>(const_cast<T*>(data)), pitch, 1, rows, columns, kDTypeOf<T>, true};
}

// A pointer that was read from memory has lost its address space, and plain loads and stores need it.
FLA_DEVICE char* in_global_memory(char* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// An element as it is stored, or zero. Nothing waits for the load until get() converts it.
class StoredNumber {
 public:
  StoredNumber() = default;
  FLA_DEVICE StoredNumber(const void* element, DType dtype, bool wanted)
      : wide_(wanted && dtype == DType::kFp32 ? *static_cast<const float*>(element) : 0.0F),
        narrow_(wanted && dtype != DType::kFp32 ? *static_cast<const uint16_t*>(element) : 0) {}

  FLA_DEVICE float get(DType dtype) const {
    const float narrow = dtype == DType::kBf16 ? unpack<Bf16>(narrow_).x : unpack<Fp16>(narrow_).x;
    return dtype == DType::kFp32 ? wide_ : narrow;
  }

 private:
  float wide_;
  uint32_t narrow_;
};

// Rows 2l and 2l + 1 of a column, in lane l.
class StoredPair {
 public:
  StoredPair() = default;
  FLA_DEVICE explicit StoredPair(const GlobalMatrix& column) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 2 * lane_index() + i;
      rows_[i] = {column.from(row).data, column.dtype, column.contains(row, 0)};
    }
  }

  FLA_DEVICE float get(int i, DType dtype) const { return rows_[i].get(dtype); }

 private:
  StoredNumber rows_[2];
};

// Consecutive tokens of one batch row: a sequence, or a chunk of one.
struct TokenRange {
  int batch, begin, length;

  // At most `limit` tokens, from `offset` on. The length is 0 past the end.
  FLA_DEVICE TokenRange part(int offset, int limit) const {
    return {batch, begin + offset, max(0, min(limit, length - offset))};
  }
};

// A kernel's argument for a tensor. Axes that the tensor lacks, at the end, have size 1. An absent tensor has
// no columns, so it reads as zero and ignores writes.
struct GlobalTensor {
  char* data = nullptr;
  int64_t strides[4] = {};
  int rows = 0;  // the size of axis 2
  int columns = 0;
  DType dtype = DType::kFp32;
  bool vectorized = false;

  GlobalTensor() = default;
  template <class Pointer>
  GlobalTensor(const TensorView<Pointer>& tensor) {
    if (!tensor) return;
    data = static_cast<char*>(const_cast<void*>(tensor.data));  // NOLINT(bugprone-casting-through-void)
    dtype = tensor.dtype;
    rows = tensor.rank > 2 ? static_cast<int>(tensor.shape[2]) : 1;
    columns = tensor.rank > 3 ? static_cast<int>(tensor.shape[3]) : 1;
    for (int i = 0; i < tensor.rank; ++i) strides[i] = tensor.shape[i] > 1 ? tensor.strides[i] : 0;
    if (columns == 1) strides[3] = 1;
    vectorized = strides[3] == 1 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
    for (int i = 0; i < 3; ++i) vectorized = vectorized && strides[i] * element_bytes(dtype) % 16 == 0;
  }

  FLA_HOST_DEVICE bool present() const { return columns != 0; }

  // Of [B, T, H] or [B, T, H, D]: one head's tokens, a row each.
  FLA_DEVICE GlobalMatrix tokens(const TokenRange& range, int head) const {
    const int64_t offset = range.batch * strides[0] + range.begin * strides[1] + head * strides[2];
    return {data + offset * element_bytes(dtype),
            strides[1],
            strides[3],
            range.length,
            columns,
            dtype,
            vectorized};
  }

  // Of [N, H, K, V]: one K x V state.
  FLA_DEVICE GlobalMatrix state(int64_t sequence, int head) const {
    const int64_t offset = sequence * strides[0] + head * strides[1];
    return {data + offset * element_bytes(dtype), strides[2], strides[3], rows, columns, dtype, vectorized};
  }
};

}  // namespace fla_verify::gpu
