// What the emulated instructions need from the running block.
#pragma once

#include <array>
#include <cstddef>

namespace fla_verify::gpu::emulation {

// Each lane's operands, which stay on its own stack.
using LaneOperands = std::array<void*, 32>;

// Waits for all 32 lanes to bring the same instruction, which the last to arrive executes for all of them.
void warp_collective(void (*instruction)(const LaneOperands&), void* operands);

// Aborts unless the bytes lie in the block's shared memory, aligned to their size.
void require_shared(const void* pointer, size_t bytes);

}  // namespace fla_verify::gpu::emulation
