#include "gpu/core/check.h"

#include <algorithm>

#include "gpu/core/runtime.h"

namespace fla_verify::gpu {
namespace {

using std::to_string;

// Lengths are ints inside the kernels, with room to round up to a whole tile.
constexpr int64_t kMaxCount = (int64_t{1} << 31) - 65536;

template <class Range, class Name>
std::string join(const Range& items, const char* separator, Name name) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + name(item);
  return text;
}

std::string shape_text(const Input& tensor) {
  if (tensor.rank < 0 || tensor.rank > Input::kMaxRank) return "rank " + to_string(tensor.rank);
  std::string text;
  for (int i = 0; i < tensor.rank; ++i) text += (i == 0 ? "" : ", ") + to_string(tensor.shape[i]);
  return "shape [" + text + "]";
}

std::string axis_text(const Axis& axis) {
  if (axis.size == kAnySize) return axis.name;
  return axis.name + std::string(*axis.name == 0 ? "" : "=") + to_string(axis.size);
}

std::string axes_text(Axes axes) { return "[" + join(axes, ", ", axis_text) + "]"; }

bool has_shape(const Input& tensor, Axes axes) {
  return tensor.rank == static_cast<int>(axes.size()) &&
         std::equal(axes.begin(), axes.end(), tensor.shape.begin(), [](const Axis& axis, int64_t size) {
           return size >= 0 && (axis.size == kAnySize || axis.size == size);
         });
}

bool is_empty(const Input& tensor) {
  return std::count(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, 0) > 0;
}

template <class Pointer>
TensorView<Pointer> dense_view(Pointer data, DType dtype, std::initializer_list<int64_t> shape) {
  TensorView<Pointer> view{data, dtype, static_cast<int>(shape.size())};
  if (view.rank > Input::kMaxRank) {
    Checker("dense").invalid("the shape has " + to_string(view.rank) + " axes.",
                             "no operator takes a tensor of more than 4 axes.", "merge or drop an axis.");
  }
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  int64_t stride = 1;
  for (int i = view.rank - 1; i >= 0; --i) {
    view.strides[i] = stride;
    stride *= view.shape[i];
  }
  return view;
}

}  // namespace

Input dense(const void* data, DType dtype, std::initializer_list<int64_t> shape) {
  return dense_view(data, dtype, shape);
}

Output dense(void* data, DType dtype, std::initializer_list<int64_t> shape) {
  return dense_view(data, dtype, shape);
}

std::string dtype_name(DType dtype) {
  constexpr std::array kNames = {"bf16", "fp16", "fp32", "int32", "int64"};
  const auto index = static_cast<size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "an unknown type";
}

void Checker::invalid(const std::string& problem, const std::string& cause, const std::string& fix) const {
  throw Error(Error::Kind::kInvalid, op_ + ": " + problem, cause, fix);
}

void Checker::unsupported(const std::string& problem, const std::string& cause,
                          const std::string& fix) const {
  throw Error(Error::Kind::kUnsupported, op_ + ": " + problem, cause, fix);
}

void Checker::input(const char* name, const Input& tensor, Axes axes, DTypes dtypes) const {
  const std::string it = name;
  if (!tensor) {
    invalid(it + " is absent.", "this call needs it.", "pass a tensor of shape " + axes_text(axes) + ".");
  }
  if (!has_shape(tensor, axes)) {
    invalid(it + " has " + shape_text(tensor) + ", but must be " + axes_text(axes) + ".",
            "the operator fixes the order of the axes, and the other arguments fix their sizes.",
            "pass that shape; for head-first data keep this order and permute the strides.");
  }
  if (std::find(dtypes.begin(), dtypes.end(), tensor.dtype) == dtypes.end()) {
    const std::string wanted = join(dtypes, " or ", dtype_name);
    const std::string problem = it + " is " + dtype_name(tensor.dtype) + ", but must be " + wanted + ".";
    const auto is_index = [](DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; };
    const std::string fix = "convert " + it + " to " + wanted + ".";
    if (is_index(tensor.dtype) != is_index(*dtypes.begin())) {
      invalid(problem, "indices are integers, and all other tensors are floating point.", fix);
    }
    unsupported(problem, "the kernel is not built for this mix of types.", fix);
  }
  if (is_empty(tensor)) return;
  if (tensor.data == nullptr) {
    invalid(it + " has " + shape_text(tensor) + " and a null pointer.",
            "only an empty tensor may have no memory.",
            "pass device memory, or a default-constructed view for an absent tensor.");
  }
  if (reinterpret_cast<uintptr_t>(tensor.data) % element_bytes(tensor.dtype) != 0) {
    invalid(it + "'s pointer is not a multiple of " + to_string(element_bytes(tensor.dtype)) + ".",
            "the GPU cannot read a misaligned " + dtype_name(tensor.dtype) + ".",
            "offset the pointer by whole elements.");
  }
  if (*std::max_element(tensor.shape.begin(), tensor.shape.begin() + tensor.rank) > kMaxCount) {
    unsupported(it + " has " + shape_text(tensor) + ".",
                "an axis may be at most " + to_string(kMaxCount) + " long.",
                "split the call along that axis.");
  }
}

void Checker::output(const char* name, const Output& tensor, Axes axes, DTypes dtypes) const {
  input(name, tensor, axes, dtypes);
  for (int i = 0; i < tensor.rank && !is_empty(tensor); ++i) {
    if (tensor.shape[i] > 1 && tensor.strides[i] == 0) {
      invalid(
          name + (" has stride 0 on axis " + to_string(i)) + ", of size " + to_string(tensor.shape[i]) + ".",
          "its elements would overwrite one another.", "give each element of an output its own memory.");
    }
  }
}

void Checker::optional_input(const char* name, const Input& tensor, Axes axes, DTypes dtypes) const {
  if (tensor) input(name, tensor, axes, dtypes);
}

void Checker::optional_output(const char* name, const Output& tensor, Axes axes, DTypes dtypes) const {
  if (tensor) output(name, tensor, axes, dtypes);
}

void Checker::head_groups(Axis wide, Axis narrow) const {
  if (narrow.size > 0 && wide.size > 0 && wide.size % narrow.size == 0) return;
  invalid(axis_text(wide) + " is not a positive multiple of " + axis_text(narrow) + ".",
          std::string("each of the ") + narrow.name + " heads serves an equal group of the " + wide.name +
              " heads.",
          "check that the axes are [batch, token, head, channel] and that the head counts divide.");
}

void Checker::head_size(Axis axis, int64_t limit) const {
  if (axis.size < 1)
    invalid(axis_text(axis) + ".", "a head needs at least one channel.", "check the last axis.");
  if (axis.size > limit) {
    unsupported(axis_text(axis) + " is above " + to_string(limit) + ".",
                "the kernel holds a whole head on one multiprocessor.", "use more, smaller heads.");
  }
}

int64_t Checker::sequences(const Input& cu_seqlens, int64_t batch, int64_t tokens) const {
  if (!cu_seqlens) return batch;
  input("cu_seqlens", cu_seqlens, {{"N+1"}}, kIndexTypes);
  if (cu_seqlens.shape[0] == 0) {
    invalid("cu_seqlens is empty.", "N sequences need N+1 offsets, the first of them 0.",
            "pass [0, " + to_string(tokens) + "] for one sequence, or leave cu_seqlens absent.");
  }
  if (batch != 1) {
    invalid("cu_seqlens is given with B=" + to_string(batch) + ".",
            "packed sequences lie end to end in one row.",
            "reshape the tensors to B=1, T=" + to_string(batch * tokens) + ", or leave cu_seqlens absent.");
  }
  return cu_seqlens.shape[0] - 1;
}

void Checker::fits_device(size_t shared_bytes, const char* fix) const {
  if (!has_device() || shared_bytes <= device_limits().shared_bytes) return;
  unsupported("this call needs " + to_string((shared_bytes + 1023) >> 10) + " KB of shared memory.",
              "this GPU gives a block " + to_string(device_limits().shared_bytes >> 10) + " KB.", fix);
}

void Checker::workspace(const char* name, const Workspace& given, size_t needed) const {
  if (needed == 0) return;
  const size_t bytes = given.data == nullptr ? 0 : given.bytes;
  if (bytes < needed) {
    invalid(name + (" has " + to_string(bytes)) + " bytes, but this call needs " + to_string(needed) + ".",
            "the kernels never allocate.", "ask the operator's size function with the same arguments.");
  }
  if (reinterpret_cast<uintptr_t>(given.data) % Arena::kAlignment != 0) {
    invalid(name + std::string(" is not aligned to 256 bytes."), "the kernels read it in whole cache lines.",
            "pass the start of an allocation, or an offset that is a multiple of 256.");
  }
}

}  // namespace fla_verify::gpu
