// Describes a tensor [B, T, H, D] to Hopper's copy engine, which then moves 128 bytes of each of 64 tokens
// with one instruction, with zeros beyond D. It knows nothing of where a packed sequence ends.
#pragma once

#include "gpu/device/sequences.cuh"
#include "gpu/recurrences/chunked/blocks.cuh"

namespace fla_verify::gpu::chunked {

// Where a tile lies in a caller's tensor.
struct TileCoord {
  TokenRange tokens;
  int head, tile;

  FLA_DEVICE bool is_whole_chunk() const { return is_64(tokens.length); }

  FLA_DEVICE GlobalMatrix in(const GlobalTensor& tensor) const {
    return tensor.tokens(tokens, head).from(0, kChunk * tile);
  }
};

// It must be a part of a kernel's __grid_constant__ argument.
struct TensorMap {
#ifndef FLA_EMULATED
  alignas(128) uint64_t opaque[16];
#endif
  bool usable;  // false for an absent tensor, a layout that the engine does not take, or a GPU without one
};

TensorMap map_tensor(const GlobalTensor& tensor, const Sequences& sequences);

// For a GateTile. The engine does not convert.
inline TensorMap map_gates(const GlobalTensor& gates, const Sequences& sequences) {
  return gates.dtype == DType::kFp32 ? map_tensor(gates, sequences) : TensorMap{};
}

}  // namespace fla_verify::gpu::chunked
