// The one load pipeline: stages in shared memory that a producer fills and consumers use, in a circle. Each
// stage has two mbarriers, which say that it is full and that it is empty.
//
//   producer   stage = producer_acquire();  start copies into it;  producer_commit()
//   consumer   stage = consumer_wait();     use it;                consumer_release()
//
// Every consumer sees every stage. A consumer may leave results in one, which the producer stores once it has
// acquired that stage again.
#pragma once

#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu {

// A stage, and how often the pipeline has gone round before it.
struct PipelineState {
  int stage = 0, phase = 0;
};

struct PipelineBarriers {
  static constexpr int kMostStages = 6;
  uint64_t full[kMostStages], empty[kMostStages];

  // Every thread of the block calls it, with the numbers of threads on each side. A barrier must follow.
  FLA_DEVICE void init(int producers, int consumers) {
    if (thread_index() >= kMostStages) return;
    init_mbarrier(full[thread_index()], producers);
    init_mbarrier(empty[thread_index()], consumers);
    publish_tiles();
  }

  // Every thread arrives for its own accesses; racecheck does not let one lane vouch for its warp's.
  FLA_DEVICE void wait_empty(PipelineState at) { wait_mbarrier(empty[at.stage], (at.phase & 1) ^ 1); }
  FLA_DEVICE void arrive_full(PipelineState at) { arrive_mbarrier(full[at.stage]); }
  FLA_DEVICE void wait_full(PipelineState at) { wait_mbarrier(full[at.stage], at.phase & 1); }
  FLA_DEVICE void arrive_empty(PipelineState at) { arrive_mbarrier(empty[at.stage]); }
};

// The producer is a warpgroup, or one thread that makes bulk copies alone. With kOverlaps a consumer may wait
// for the next stages before it releases the first.
template <class Stage, int kProducerThreads = kWarpgroupSize, bool kOverlaps = false>
class Pipeline {
 public:
  // Every thread of the block constructs it, before run_roles. `consumers` counts warpgroups.
  FLA_DEVICE Pipeline(PipelineBarriers& barriers, void* stages, int count, int consumers,
                      int stage_bytes = sizeof(Stage))
      : barriers_(barriers), stages_(static_cast<char*>(stages)), stage_bytes_(stage_bytes), count_(count) {
    barriers.init(kProducerThreads, consumers * kWarpgroupSize);
  }

  FLA_DEVICE Stage& producer_acquire() {
    barriers_.wait_empty(next_);
    return current();
  }

  // What bulk copies into the acquired stage must signal.
  FLA_DEVICE uint64_t& full_barrier() const { return barriers_.full[next_.stage]; }

  // Whether consumers have had the acquired stage.
  FLA_DEVICE bool is_used() const { return next_.phase > 0; }

  // It does not wait: the stage is full once the copies have landed.
  FLA_DEVICE void producer_commit() {
    if constexpr (kProducerThreads > 1) {
      sync_warp();
      tie_copies_to(full_barrier());
    }
    barriers_.arrive_full(next_);
    advance(next_);
  }

  // In place of the commit, when nothing is left to load.
  FLA_DEVICE void producer_skip() { advance(next_); }

  // For a producer that would otherwise end while its threads' copies are on their way.
  FLA_DEVICE void producer_tail() const {
    if constexpr (kProducerThreads > 1) {
      commit_copies();
      wait_copies();
    }
  }

  // Unless it is kForProducts, wgmma must not read what the producer wrote without the copy engine.
  template <bool kForProducts = (kProducerThreads > 1)>
  FLA_DEVICE Stage& consumer_wait() {
    barriers_.wait_full(next_);
    if constexpr (kForProducts) publish_tiles();
    Stage& stage = current();
    if constexpr (kOverlaps) advance(next_);
    return stage;
  }

  // Of the oldest stage that is held. An arrival can overtake loads whose values are not yet used, and then
  // so can the next bulk copy: use them first, or fence.
  FLA_DEVICE void consumer_release() {
    PipelineState& oldest = kOverlaps ? oldest_ : next_;
    barriers_.arrive_empty(oldest);
    advance(oldest);
  }

  // Goes to where so many stages have been used. A loop that does so keeps no state but its own counter.
  FLA_DEVICE void seek(unsigned uses) {
    next_ = {static_cast<int>(uses % count_), static_cast<int>(uses / count_)};
  }

  // For stages that are meant for another consumer.
  FLA_DEVICE void consumer_skip(int stages) {
#pragma unroll 1
    for (int n = 0; n < stages; ++n) {
      consumer_wait<false>();
      consumer_release();
    }
  }

  // The stage that the producer has acquired, or that a consumer without kOverlaps holds.
  FLA_DEVICE int index() const { return next_.stage; }
  FLA_DEVICE Stage& current() const {
    return *reinterpret_cast<Stage*>(stages_ + next_.stage * stage_bytes_);
  }

 private:
  FLA_DEVICE void advance(PipelineState& state) const {
    state = state.stage + 1 < count_ ? PipelineState{state.stage + 1, state.phase}
                                     : PipelineState{0, state.phase + 1};
  }

  PipelineBarriers& barriers_;
  char* stages_;
  int stage_bytes_, count_;
  PipelineState next_, oldest_;
};

// A block has kMostConsumers warpgroups and then the producer's. The first `consumers` call consume(number).
// Unless kRegisters is 0 their threads get that many registers, at the producer's expense. kResident is the
// number of blocks on a multiprocessor, as in the launch bounds.
template <int kMostConsumers, int kRegisters, int kResident = 1, class Produce, class Consume>
FLA_DEVICE void run_roles(int consumers, Produce produce, Consume consume) {
  constexpr int kRoles = kMostConsumers + 1,
                kAtLaunch = 65536 / (kResident * kRoles * kWarpgroupSize) / 8 * 8;
  sync_block();
  const int role = warpgroup_index();
  if (role == kMostConsumers) {
    if constexpr (kRegisters > 0) shrink_registers<kRoles * kAtLaunch - kMostConsumers * kRegisters>();
    produce();
  } else {
    if constexpr (kRegisters > 0) grow_registers<kRegisters>();
    if (role < consumers) consume(role);
  }
}

}  // namespace fla_verify::gpu
