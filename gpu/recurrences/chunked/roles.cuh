// The warpgroups of the scans and of the token gradients: one producer, which also stores the results that
// are left in a stage, and one or two consumers, which only multiply.
#pragma once

#include "gpu/device/pipeline.cuh"
#include "gpu/recurrences/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kMostStages = 3;
inline constexpr int kMostConsumers = 2;
inline constexpr int kRoleThreads = (kMostConsumers + 1) * kWarpgroupSize;
inline constexpr int kConsumerRegisters = 232;

enum NamedBarrier { kProducerBarrier = 1, kConsumerBarrier, kOwnBarriers };

FLA_DEVICE void sync_consumers() { sync_named(kConsumerBarrier, kMostConsumers * kWarpgroupSize); }

FLA_DEVICE void sync_producer() { sync_named(kProducerBarrier, kWarpgroupSize); }

// Among the warps of one consumer.
FLA_DEVICE void sync_consumer(int consumer) { sync_named(kOwnBarriers + consumer, kWarpgroupSize); }

// By the producer. After it the stored tiles may be filled again.
FLA_DEVICE void finish_stores() {
  wait_stores();
  sync_producer();
}

}  // namespace fla_verify::gpu::chunked
