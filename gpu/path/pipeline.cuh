// A ring of stages in shared memory, filled by one warpgroup and read by kReaders others.
//
// Each reader has barriers of its own, so readers drift apart, and one's softmax runs under another's
// products.
#pragma once

#include "gpu/device/warpgroup.cuh"

namespace fla_verify::gpu::path {

template <int kReaders>
class Pipeline {
 public:
  static constexpr int kMaxStages = 3;
  static constexpr int kThreads = (kReaders + 1) * kWarpgroupSize;
  static_assert(kMaxStages * (kReaders + 1) < 16, "the named barriers");

  // `items` pass through `stages` stages.
  FLA_DEVICE Pipeline(int stages, int items) : stages_(stages), left_(items) {}

  // The loader's whole life. start(item, stage) issues the copies of an item; two items are in flight.
  template <class Start>
  FLA_DEVICE void load(Start start) {
    int previous = 0;
    for (int item = 0; item <= left_; ++item) {
      if (item < left_) {
        if (item >= stages_) sync_named(free_barrier(stage_), kThreads);
        start(item, stage_);
      }
      commit_copies();
      wait_copies<1>();
      for (int reader = 0; reader < kReaders && item > 0; ++reader)
        arrive_named(full_barrier(previous, reader), 2 * kWarpgroupSize);
      previous = stage_;
      advance();
    }
  }

  // A reader calls these two for every item. `acquire` returns its stage.
  FLA_DEVICE int acquire(int reader) const {
    sync_named(full_barrier(stage_, reader), 2 * kWarpgroupSize);
    publish_panels();  // here, because in the loader it could wait for the copies that are still in flight
    return stage_;
  }

  FLA_DEVICE void release() {
    if (left_-- > stages_) arrive_named(free_barrier(stage_), kThreads);
    advance();
  }

 private:
  static FLA_DEVICE int free_barrier(int stage) { return 1 + stage; }
  static FLA_DEVICE int full_barrier(int stage, int reader) { return 1 + (reader + 1) * kMaxStages + stage; }
  FLA_DEVICE void advance() { stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1; }

  int stages_, left_, stage_ = 0;
};

}  // namespace fla_verify::gpu::path
