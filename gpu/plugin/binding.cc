#include "gpu/plugin/binding.h"

#include "gpu/core/check.h"

namespace fla_verify::gpu::plugin {
namespace {

std::optional<DType> dtype_of(DLDataType type) {
  if (type.lanes != 1) return std::nullopt;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBf16;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFp16;
  if (type.code == kDLFloat && type.bits == 32) return DType::kFp32;
  if (type.code == kDLInt && type.bits == 32) return DType::kInt32;
  if (type.code == kDLInt && type.bits == 64) return DType::kInt64;
  return std::nullopt;
}

}  // namespace

Output Call::tensor(const char* name) const {
  const DLTensor* given = fla_tensor(&call_, name);
  return given == nullptr ? Output{} : view_of(name, *given, 0);
}

std::pair<Output, int64_t> Call::merged(const char* name) const {
  const DLTensor* given = fla_tensor(&call_, name);
  if (given == nullptr) return {};
  Output view = view_of(name, *given, 1);
  if (given->ndim != 5 || view.shape[0] != tensor("q").shape[1]) {
    Checker(call_.op).invalid(name + std::string(" does not have the axes [B, T, HV, K, V]."),
                              "it holds a state for each token.", "slice a longer buffer to T tokens.");
  }
  if (view.shape[0] == 1) view.strides[0] = given->strides[0];
  view.shape[0] *= given->shape[0];
  return {view, given->strides[0]};
}

Output Call::view_of(const char* name, const DLTensor& given, int first_axis) const {
  const std::optional<DType> dtype = dtype_of(given.dtype);
  if (!dtype) {
    Checker(call_.op).unsupported(
        name + (" has " + std::to_string(given.dtype.bits)) + "-bit elements of another type.",
        "the kernels take bf16, fp16 and fp32, and int32 or int64 indices.", "convert it to one of those.");
  }
  const int rank = given.ndim - first_axis;
  if (rank < 1 || rank > Output::kMaxRank) {
    Checker(call_.op).invalid(name + (" has " + std::to_string(given.ndim)) + " axes.",
                              "no operator gives it so many or so few.",
                              "see its shape in docs/operators.md.");
  }
  Output view{static_cast<char*>(given.data) + given.byte_offset, *dtype, rank};
  for (int i = 0; i < view.rank; ++i) {
    view.shape[i] = given.shape[first_axis + i];
    view.strides[i] = given.strides[first_axis + i];
  }
  return view;
}

std::optional<double> Call::number(const char* name) const {
  const FlaOption* option = fla_option(&call_, name);
  return option == nullptr ? std::nullopt : std::optional(option->number);
}

void Call::refuse(const char* problem, const char* cause, const char* fix) const {
  Checker(call_.op).unsupported(problem, cause, fix);
}

}  // namespace fla_verify::gpu::plugin
