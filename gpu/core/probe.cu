#include "gpu/core/runtime.h"

#ifndef FLA_EMULATED

namespace fla_verify::gpu {
namespace {

__global__ void empty_kernel() {}

}  // namespace

const void* probe_kernel() { return reinterpret_cast<const void*>(empty_kernel); }

}  // namespace fla_verify::gpu

#endif  // FLA_EMULATED
