// Describes a tensor [B, T, H, D] to Hopper's copy engine, which then moves a box of 128 bytes of each of
// several tokens with one instruction, with zeros beyond D. It knows nothing of where a packed sequence ends.
#pragma once

#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu {

// It must be a part of a kernel's __grid_constant__ argument.
struct TensorMap {
#ifndef FLA_EMULATED
  alignas(128) uint64_t opaque[16];
#endif
  bool usable;  // false for an absent tensor, a layout that the engine does not take, or a GPU without one
};

TensorMap map_tensor(const GlobalTensor& tensor, const Sequences& sequences, int box_tokens = 64);

}  // namespace fla_verify::gpu
