// Describes a tensor [B, T, H, D] to Hopper's copy engine, which then moves 128 bytes of each of 64 tokens
// with one instruction, with zeros beyond D. It knows nothing of where a packed sequence ends.
#pragma once

#include "gpu/chunked/blocks.cuh"
#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu::chunked {

// Where a panel lies in a caller's tensor.
struct PanelPlace {
  TokenRange tokens;
  int head, panel;

  FLA_DEVICE bool is_whole_chunk() const { return is_64(tokens.length); }

  FLA_DEVICE GlobalMatrix in(const GlobalTensor& tensor) const {
    return tensor.tokens(tokens, head).from(0, kChunk * panel);
  }
};

// It must be a part of a kernel's __grid_constant__ argument.
struct PanelMap {
#ifndef FLA_EMULATED
  alignas(128) uint64_t opaque[16];
#endif
  bool usable;  // false for an absent tensor, a layout that the engine does not take, or a GPU without one
};

PanelMap map_panels(const GlobalTensor& tensor, const Sequences& sequences);

// For a GatePanel. The engine does not convert.
inline PanelMap map_gates(const GlobalTensor& gates, const Sequences& sequences) {
  return gates.dtype == DType::kFp32 ? map_panels(gates, sequences) : PanelMap{};
}

}  // namespace fla_verify::gpu::chunked
