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
  if (given == nullptr) return {};
  const std::optional<DType> dtype = dtype_of(given->dtype);
  if (!dtype) {
    Checker(call_.op).unsupported(
        name + (" has " + std::to_string(given->dtype.bits)) + "-bit elements of another type.",
        "the kernels take bf16, fp16 and fp32, and int32 or int64 indices.", "convert it to one of those.");
  }
  if (given->ndim < 1 || given->ndim > Output::kMaxRank) {
    Checker(call_.op).invalid(name + (" has " + std::to_string(given->ndim)) + " axes.",
                              "every tensor of every operator has from 1 to 4.",
                              "see its shape in docs/operators.md.");
  }
  Output view{static_cast<char*>(given->data) + given->byte_offset, *dtype, given->ndim};
  for (int i = 0; i < view.rank; ++i) {
    view.shape[i] = given->shape[i];
    view.strides[i] = given->strides[i];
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
