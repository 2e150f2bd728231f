// The warpgroups of the scans and of the token gradients: one producer, which also stores the results that
// are left in a stage, and one or two consumers, which only multiply.
#pragma once

#include "gpu/chunked/transfer.cuh"
#include "gpu/device/pipeline.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kMostStages = 3;
inline constexpr int kMostReaders = 2;
inline constexpr int kRoleThreads = (kMostReaders + 1) * kWarpgroupSize;
inline constexpr int kReaderRegisters = 232;

enum NamedBarrier { kProducerBarrier = 1, kReaderBarrier };

FLA_DEVICE void sync_readers() { sync_named(kReaderBarrier, kMostReaders * kWarpgroupSize); }

// By the producer. After it the stored panels may be filled again.
FLA_DEVICE void finish_stores() {
  wait_stores();
  sync_named(kProducerBarrier, kWarpgroupSize);
}

}  // namespace fla_verify::gpu::chunked
