#include "gpu/device/tensor_map.cuh"

#ifndef FLA_EMULATED
#include <cudaTypedefs.h>
#endif

namespace fla_verify::gpu {

#ifdef FLA_EMULATED

TensorMap map_tensor(const GlobalTensor& /*tensor*/, const Sequences& /*sequences*/, int /*box_tokens*/) {
  return {};
}

#else

namespace {

// Through the runtime, so that the library need not link to the driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  constexpr char kName[] = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  if (status != cudaSuccess) cudaGetLastError();  // the launch that follows reports what matters
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

TensorMap map_tensor(const GlobalTensor& tensor, const Sequences& sequences, int box_tokens) {
  static const auto encode = find_encoder();
  TensorMap map{};
  if (encode == nullptr || !tensor.vectorized || tensor.columns % 8 != 0 || sequences.tokens < box_tokens)
    return map;

  // Innermost first: channel, head, token, batch.
  const cuuint64_t sizes[] = {cuuint64_t(tensor.columns), cuuint64_t(tensor.rows),
                              cuuint64_t(sequences.tokens),
                              cuuint64_t(sequences.packed() ? 1 : sequences.count)};
  cuuint64_t strides[3];
  for (int i = 0; i < 3; ++i) {
    const int64_t bytes = sizes[i + 1] == 1 ? 16 : tensor.strides[2 - i] * element_bytes(tensor.dtype);
    if (bytes <= 0) return map;
    strides[i] = bytes;
  }
  const bool wide = tensor.dtype == DType::kFp32;
  const cuuint32_t box[] = {wide ? 32U : 64U, 1, cuuint32_t(box_tokens), 1}, steps[] = {1, 1, 1, 1};
  // Only an adding store needs more than the elements' size.
  const CUtensorMapDataType type = wide                           ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                   : tensor.dtype == DType::kBf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                                                  : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  static_assert(sizeof(CUtensorMap) == sizeof(map.opaque));
  map.usable = encode(reinterpret_cast<CUtensorMap*>(map.opaque), type, 4, tensor.data, sizes, strides, box,
                      steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  return map;
}

#endif  // FLA_EMULATED

}  // namespace fla_verify::gpu
