// A ring of stages in shared memory, filled by one warpgroup and read by kReaders others.
//
// Each reader has barriers of its own, so readers drift apart, and one's softmax runs under another's
// products. On sm_90a a stage is given back through its member `free`, since racecheck takes reads before a
// named barrier's arrival for a race.
#pragma once

#include "gpu/device/bulk.cuh"

namespace fla_verify::gpu::path {

template <class Stage, int kReaders>
class Pipeline {
 public:
  static constexpr int kMaxStages = 3;
  static constexpr int kThreads = (kReaders + 1) * kWarpgroupSize;
  static_assert(kMaxStages * (kReaders + 1) < 16, "the named barriers");

  // Every thread of the block calls it first.
  static FLA_DEVICE void prepare([[maybe_unused]] int stages) {
#ifdef FLA_WGMMA
    if (thread_index() < stages) init_signal(at(thread_index()).free, kReaders * kWarpgroupSize);
    sync_block();
#endif
  }

  // `items` pass through `stages` stages.
  FLA_DEVICE Pipeline(int stages, int items) : stages_(stages), left_(items) {}

  // The loader's whole life. start(item, stage) issues the copies of an item; two items are in flight.
  template <class Start>
  FLA_DEVICE void load(Start start) {
    int previous = 0;
    for (int item = 0; item <= left_; ++item) {
      if (item < left_) {
        if (item >= stages_) wait_until_free();
        start(item, at(stage_));
      }
      commit_copies();
      wait_copies<1>();
      for (int reader = 0; reader < kReaders && item > 0; ++reader)
        arrive_named(full_barrier(previous, reader), 2 * kWarpgroupSize);
      previous = stage_;
      advance();
    }
  }

  // A reader calls these two for every item.
  FLA_DEVICE const Stage& acquire(int reader) const {
    sync_named(full_barrier(stage_, reader), 2 * kWarpgroupSize);
    publish_panels();  // here, because in the loader it could wait for the copies that are still in flight
    return at(stage_);
  }

  FLA_DEVICE void release() {
    if (left_-- > stages_) give_back();
    advance();
  }

 private:
#ifdef FLA_WGMMA
  FLA_DEVICE void give_back() const { arrive_signal(at(stage_).free); }
  FLA_DEVICE void wait_until_free() {
    if (stage_ == 0) parity_ ^= 1;
    wait_signal(at(stage_).free, parity_);
  }
  int parity_ = 1;
#else
  FLA_DEVICE void give_back() const { arrive_named(1 + stage_, kThreads); }
  FLA_DEVICE void wait_until_free() const { sync_named(1 + stage_, kThreads); }
#endif

  static FLA_DEVICE Stage& at(int stage) { return (&panel_memory<Stage>())[stage]; }
  static FLA_DEVICE int full_barrier(int stage, int reader) { return 1 + (reader + 1) * kMaxStages + stage; }
  FLA_DEVICE void advance() { stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1; }

  int stages_, left_, stage_ = 0;
};

}  // namespace fla_verify::gpu::path
