// Describes a 16-bit tensor [B, T, H, D] to Hopper's copy engine, which then moves a whole panel of 64 tokens
// and 64 channels with one instruction, with zeros beyond D. It knows nothing of where a packed sequence
// ends.
#pragma once

#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu::chunked {

// It must be a part of a kernel's __grid_constant__ argument.
struct PanelMap {
#ifndef FLA_EMULATED
  alignas(128) uint64_t opaque[16];
#endif
  bool usable;  // false for an absent tensor, a layout that the engine does not take, or a GPU without one
};

PanelMap map_panels(const GlobalTensor& tensor, const Sequences& sequences);

}  // namespace fla_verify::gpu::chunked
