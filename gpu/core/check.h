// Argument checks that the operators share. Each throws an Error in the caller's terms.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

std::string dtype_name(DType dtype);

// One axis of an expected shape: its letter, and its size or kAnySize.
inline constexpr int64_t kAnySize = -1;
struct Axis {
  const char* name;
  int64_t size = kAnySize;
};

using Axes = std::initializer_list<Axis>;
using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kFloatTypes = {DType::kBf16, DType::kFp16, DType::kFp32};
inline constexpr DTypes kIndexTypes = {DType::kInt32, DType::kInt64};

class Checker {
 public:
  explicit Checker(std::string_view op) : op_(op) {}

  [[noreturn]] void invalid(const std::string& problem, const std::string& cause,
                            const std::string& fix) const;
  [[noreturn]] void unsupported(const std::string& problem, const std::string& cause,
                                const std::string& fix) const;

  // The tensor has this shape and one of these types, and a usable pointer. An output's elements must also
  // not be broadcast. The optional forms accept an absent tensor.
  void input(const char* name, const Input& tensor, Axes axes, DTypes dtypes) const;
  void output(const char* name, const Output& tensor, Axes axes, DTypes dtypes) const;
  void optional_input(const char* name, const Input& tensor, Axes axes, DTypes dtypes) const;
  void optional_output(const char* name, const Output& tensor, Axes axes, DTypes dtypes) const;

  // The wide head count is a whole multiple of the narrow one.
  void head_groups(Axis wide, Axis narrow) const;

  // A head size is at least 1 (else invalid) and at most `limit` (else unsupported).
  void head_size(Axis axis, int64_t limit) const;

  // Checks the optional `cu_seqlens` against B and T, without reading it. Returns the number of sequences.
  int64_t sequences(const Input& cu_seqlens, int64_t batch, int64_t tokens) const;

  // The current GPU can run the library, and a kernel that needs this much shared memory. Every plan calls
  // it, with the most that its forward and its backward need, so that no launch fails for either reason.
  void fits_device(size_t shared_bytes = 0, const char* fix = "use a smaller head size.") const;

  void workspace(const char* name, const Workspace& given, size_t needed) const;

 private:
  std::string op_;
};

// Cuts a workspace into aligned arrays. Over an empty workspace it only adds up their sizes, so that one
// function both sizes and lays out a kernel's scratch memory.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(const Workspace& workspace = {}) : base_(static_cast<char*>(workspace.data)) {}

  template <class T>
  T* take(int64_t count) {
    T* array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += (static_cast<size_t>(count) * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return array;
  }

  size_t bytes() const { return bytes_; }

 private:
  char* base_;
  size_t bytes_ = 0;
};

}  // namespace fla_verify::gpu
