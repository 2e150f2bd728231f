// The pipeline of the kernels that walk the tree. Its stages come whole from the workspace, so on sm_90a the
// producer is one thread. Its two consumers can take turns at the tensor cores.
#pragma once

#include "gpu/device/bulk.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/path_attn/transfer.cuh"

namespace fla_verify::gpu::path_attention {

inline constexpr int kMaxConsumers = 2;
inline constexpr int kMaxResident = 2;
inline constexpr int kProducerThreads = kHopperCode ? 1 : kWarpgroupSize;

constexpr int walk_threads(int consumers = kMaxConsumers) { return (consumers + 1) * kWarpgroupSize; }

// Thread blocks can share a multiprocessor only where the producer can give up its registers.
constexpr int resident_here(int wanted) { return kHopperCode ? wanted : 1; }

template <class Stage>
class WalkPipeline : public Pipeline<Stage, kProducerThreads, true> {
 public:
  FLA_DEVICE WalkPipeline(PipelineBarriers& barriers, Stage* stages, int count, int consumers)
      : WalkPipeline::Pipeline(barriers, stages, count, consumers), consumers_(consumers) {}

  FLA_DEVICE int consumers() const { return consumers_; }

  // As run_roles.
  template <int kRegisters, int kResident = 1, int kConsumers = kMaxConsumers, class Produce, class Consume>
  FLA_DEVICE void run(Produce produce, Consume consume) {
    const auto in_turn = [&](int consumer) {
      consumer_ = thread_index() / kWarpgroupSize;  // `consumer`, but in a register that barriers can name
      pass_turn(consumer == 1);
      consume(consumer);
      take_turn(consumer == 0 && consumers_ == kMaxConsumers);
    };
    const auto alone = [&] {
      if (kProducerThreads > 1 || group_thread() == 0) produce();
      this->producer_tail();
    };
    run_roles<kConsumers, kRegisters, kResident>(consumers_, alone, in_turn);
  }

  // Into the acquired stage.
  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) {
#ifdef FLA_WGMMA
    copy_bulk(target, source, count * sizeof(Item), this->full_barrier());
#else
    start_copy(target, source, count);
#endif
  }

  // Whether the next stage is already full. Unlike a wait, the question can be put under other work.
  FLA_DEVICE bool consumer_peek() const {
    uint32_t full = 0;
#ifdef FLA_WGMMA
    asm volatile(
        "{.reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
        : "=r"(full)
        : "r"(shared_address(&this->full_barrier())), "r"(parity_)
        : "memory");
#endif
    return full != 0;
  }

  // These two replace the pipeline's, so that a wait can be left out if consumer_peek found the stage `full`.
  FLA_DEVICE Stage& consumer_wait(bool full = false) {
    if (!full) [[unlikely]]
      wait_mbarrier(this->full_barrier(), parity_);
    Stage& stage = this->current();
    this->producer_skip();  // which only moves on to the next stage
    if (this->index() == 0) parity_ ^= 1;
    return stage;
  }

  FLA_DEVICE void consumer_skip(int stages) {
#pragma unroll 1
    for (int n = 0; n < stages; ++n) {
      consumer_wait();
      this->consumer_release();
    }
  }

  // For a stage with values that were loaded but are yet to be used.
  FLA_DEVICE void release_after_reads() {
    publish_tiles();
    this->consumer_release();
  }

  // A barrier for one consumer's warps.
  FLA_DEVICE void sync_consumer() const { sync_named(kConsumerBarriers + consumer_, kWarpgroupSize); }

  // Consumers that work `together` take turns, so that one's softmax runs under the other's products.
  FLA_DEVICE void take_turn(bool together) const {
    if (together) sync_named(kTurnBarriers + consumer_, 2 * kWarpgroupSize);
  }

  FLA_DEVICE void pass_turn(bool together) const {
    if (together) arrive_named(kTurnBarriers + (consumer_ ^ 1), 2 * kWarpgroupSize);
  }

 private:
  static constexpr int kConsumerBarriers = 1, kTurnBarriers = kConsumerBarriers + kMaxConsumers;

  int consumers_, consumer_ = 0, parity_ = 0;
};

}  // namespace fla_verify::gpu::path_attention
