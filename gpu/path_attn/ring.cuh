// A ring of stages in shared memory, filled from the workspace by a loader and read by one or two warpgroups.
//
//   loader   stage = claim();  copy(...) one or more times;  send()
//   reader   stage = acquire();  use it;  release();  or skip()
//
// Each reader sees every item. Readers drift apart, so one's softmax runs under the other's products. On
// sm_90a the loader is one thread that starts bulk copies; elsewhere it is a warpgroup, with named barriers.
#pragma once

#include "gpu/device/bulk.cuh"
#include "gpu/path_attn/sheet.cuh"

namespace fla_verify::gpu::path {

inline constexpr int kMaxStages = 4;
inline constexpr int kMaxReaders = 2;
inline constexpr int kRingThreads = (kMaxReaders + 1) * kWarpgroupSize;
inline constexpr int kSheetAlignment = 1024;

struct RingSignals {
  uint64_t full[kMaxStages], free[kMaxStages];
  char keeps_sheets_aligned[kSheetAlignment - sizeof(uint64_t) * 2 * kMaxStages];
};

template <class Stage>
class Ring {
 public:
  // Every thread of the block constructs it.
  FLA_DEVICE Ring(RingSignals& signals, Stage* stages, int count, int readers)
      : signals_(signals), stages_(stages), count_(count), readers_(readers) {
#ifdef FLA_WGMMA
    if (thread_index() < kMaxStages) {
      init_signal(signals.full[thread_index()], 1);
      init_signal(signals.free[thread_index()], readers * kWarpgroupSize / kWarpSize);
    }
    sync_block();
#endif
  }

  FLA_DEVICE int readers() const { return readers_; }

  // Runs load() in the loader and read(reader) in each reader, and moves the registers to the readers.
  template <bool kMoveRegisters, class Load, class Read>
  FLA_DEVICE void run(Load load, Read read) {
    role_ = warpgroup_index();
    if (role_ == kMaxReaders) {
      if constexpr (kMoveRegisters) shrink_registers<40>();
#ifdef FLA_WGMMA
      if (group_thread() == 0) load();
#else
      load();
      for (int stage = 0; stage < count_; ++stage, advance()) claim();
#endif
    } else {
      if constexpr (kMoveRegisters) grow_registers<232>();
      if (role_ < readers_) read(role_);
    }
  }

#ifdef FLA_WGMMA
  FLA_DEVICE Stage& claim() {
    wait_signal(signals_.free[stage_], (lap_ & 1) ^ 1);
    return stages_[stage_];
  }

  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) {
    copy_bulk(target, source, count * sizeof(Item), signals_.full[stage_]);
  }

  FLA_DEVICE void send() {
    arrive_signal(signals_.full[stage_]);
    advance();
  }

  FLA_DEVICE const Stage& acquire() {
    wait_signal(signals_.full[stage_], lap_ & 1);
    return stages_[stage_];
  }

  FLA_DEVICE void release() {
    sync_warp();
    if (lane_index() == 0) arrive_signal(signals_.free[stage_]);
    advance();
  }
#else
  FLA_DEVICE Stage& claim() {
    if (lap_ > 0) sync_named(barrier(kMaxReaders), (readers_ + 1) * kWarpgroupSize);
    return stages_[stage_];
  }

  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) {
    start_copy(target, source, count);
  }

  FLA_DEVICE void send() {
    commit_copies();
    wait_copies();
    for (int reader = 0; reader < readers_; ++reader) arrive_named(barrier(reader), 2 * kWarpgroupSize);
    advance();
  }

  FLA_DEVICE const Stage& acquire() {
    sync_named(barrier(role_), 2 * kWarpgroupSize);
    return stages_[stage_];
  }

  FLA_DEVICE void release() {
    arrive_named(barrier(kMaxReaders), (readers_ + 1) * kWarpgroupSize);
    advance();
  }
#endif

  FLA_DEVICE void skip(int items) {
#pragma unroll 1
    for (int item = 0; item < items; ++item) {
      acquire();
      release();
    }
  }

  // A barrier for one reader's warps.
  FLA_DEVICE void sync_reader() const {
    sync_named(1 + kMaxStages * (kMaxReaders + 1) + role_, kWarpgroupSize);
  }

 private:
  // A stage has a named barrier for each reader, and one on which the loader waits.
  FLA_DEVICE int barrier(int role) const { return 1 + stage_ * (kMaxReaders + 1) + role; }

  FLA_DEVICE void advance() {
    if (++stage_ < count_) return;
    stage_ = 0;
    ++lap_;
  }

  RingSignals& signals_;
  Stage* stages_;
  int count_, readers_;
  int role_ = 0, stage_ = 0, lap_ = 0;
};

}  // namespace fla_verify::gpu::path
