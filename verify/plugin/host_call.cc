#include "verify/plugin/host_call.h"

#include <span>

#include "reference/tensor/error.h"
#include "verify/plugin/strided.h"

namespace fla_verify {

static_assert(static_cast<int>(Precision::fp64) + 1 == FLA_PRECISION_FP64 &&
              static_cast<int>(Precision::bf16) + 1 == FLA_PRECISION_BF16);

DLDataType to_dlpack(DType dtype) {
  if (dtype == DType::fp8_e4m3) return {FLA_FLOAT8_E4M3, 8, 1};
  if (is_fp8(dtype)) return {FLA_FLOAT8_E5M2, 8, 1};
  const DLDataTypeCode floating = dtype == DType::bf16 ? kDLBfloat : kDLFloat;
  return {.code = static_cast<uint8_t>(is_floating(dtype) ? floating : kDLInt),
          .bits = static_cast<uint8_t>(8 * size_of(dtype)),
          .lanes = 1};
}

std::optional<DType> from_dlpack(DLDataType type) {
  for (const DType dtype : {DType::fp64, DType::fp32, DType::fp16, DType::bf16, DType::int32, DType::int64,
                            DType::fp8_e4m3, DType::fp8_e5m2}) {
    const DLDataType known = to_dlpack(dtype);
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return dtype;
  }
  return std::nullopt;
}

int32_t to_plugin_precision(Precision precision) { return static_cast<int32_t>(precision) + 1; }

std::optional<Precision> from_plugin_precision(int32_t precision) {
  if (precision < FLA_PRECISION_FP64 || precision > FLA_PRECISION_BF16) return std::nullopt;
  return static_cast<Precision>(precision - 1);
}

Tensor read_tensor(const DLTensor& tensor) {
  Tensor values(from_dlpack(tensor.dtype).value(), Shape(tensor.shape, tensor.shape + tensor.ndim));
  gather(static_cast<const std::byte*>(tensor.data), Shape(tensor.strides, tensor.strides + tensor.ndim),
         values);
  return values;
}

void write_tensor(const Tensor& values, const DLTensor& target) {
  const DType dtype = from_dlpack(target.dtype).value();
  const Shape shape(target.shape, target.shape + target.ndim);
  if (values.shape() != shape) {
    throw InputError("a result's buffer has shape " + to_string(shape),
                     "the result has shape " + to_string(values.shape()),
                     "pass a buffer of the result's shape");
  }
  scatter(values.dtype() == dtype ? values : values.cast(dtype), static_cast<std::byte*>(target.data),
          Shape(target.strides, target.strides + target.ndim));
}

Call read_call(const FlaCall& call) {
  const Operator& op = find_operator(call.op);
  Tensors tensors;
  for (const FlaTensor& entry : std::span(call.tensors, call.tensor_count)) {
    const std::string_view name = entry.name;
    const bool cotangent = name.starts_with('d') && op.find_output(name.substr(1)) != nullptr;
    if (cotangent || op.find_input(name) != nullptr) tensors.emplace(name, read_tensor(entry.tensor));
  }
  Options options;
  for (const FlaOption& option : std::span(call.options, call.option_count))
    options[option.name] = option.text;
  return {op, std::move(tensors), options};
}

void write_results(const Tensors& results, const FlaCall& call) {
  for (const FlaTensor& entry : std::span(call.tensors, call.tensor_count)) {
    const auto result = results.find(entry.name);
    if ((entry.access & FLA_WRITE) != 0 && result != results.end())
      write_tensor(result->second, entry.tensor);
  }
}

int reply_with(const FlaCall& call, int status, std::string_view message) {
  call.message[message.copy(call.message, FLA_MESSAGE_BYTES - 1)] = '\0';
  return status;
}

}  // namespace fla_verify
