// A ring of stages in shared memory, filled from the workspace by a loader and read by one or two warpgroups.
//
//   loader   stage = claim();  copy(...) one or more times;  send()
//   reader   stage = acquire();  use it;  release();  or skip()
//
// Each reader sees every item, and releases items in the order in which it acquired them. On sm_90a the
// loader is one thread that starts bulk copies; elsewhere it is a warpgroup, with named barriers and only
// kFewestStages stages.
#pragma once

#include "gpu/device/bulk.cuh"
#include "gpu/path_attn/transfer.cuh"

namespace fla_verify::gpu::path {

inline constexpr int kMaxStages = 6;
inline constexpr int kMaxReaders = 2;
inline constexpr int kRingThreads = (kMaxReaders + 1) * kWarpgroupSize;
inline constexpr int kSheetAlignment = 1024;
inline constexpr int kMaxResident = 2;

// Thread blocks can share a multiprocessor only where the loader can give up its registers.
constexpr int resident_here([[maybe_unused]] int wanted) {
#ifdef FLA_WGMMA
  return wanted;
#else
  return 1;
#endif
}

struct RingSignals {
  uint64_t full[kMaxStages], free[kMaxStages];
  char keeps_sheets_aligned[kSheetAlignment - sizeof(uint64_t) * 2 * kMaxStages];
};

template <class Stage, int kFewestStages>
class Ring {
 public:
  // Every thread of the block constructs it.
  FLA_DEVICE Ring(RingSignals& signals, Stage* stages, int count, int readers)
      : signals_(signals), stages_(stages), count_(count), readers_(readers) {
#ifdef FLA_WGMMA
    if (thread_index() < kMaxStages) {
      init_signal(signals.full[thread_index()], 1);
      init_signal(signals.free[thread_index()], readers * kWarpgroupSize);
    }
    sync_block();
#else
    count_ = kFewestStages;
#endif
  }

  FLA_DEVICE int readers() const { return readers_; }

  // Runs load() in the loader and read(reader) in each reader. Unless kRegisters is 0, each reader's threads
  // get that many registers, at the loader's expense; kResident is that of the launch bounds.
  template <int kRegisters, int kResident = 1, class Load, class Read>
  FLA_DEVICE void run(Load load, Read read) {
    role_ = warpgroup_index();
    if (role_ == kMaxReaders) {
      if constexpr (kRegisters > 0)
        shrink_registers<registers_of_all_roles(kResident) - kMaxReaders * kRegisters>();
#ifdef FLA_WGMMA
      if (group_thread() == 0) load();
#else
      load();
      for (int stage = 0; stage < count_; ++stage, advance(next_)) claim();
#endif
    } else {
      if constexpr (kRegisters > 0) grow_registers<kRegisters>();
      if (role_ >= readers_) return;
      pass_turn(role_ == 1);
      read(role_);
      take_turn(role_ == 0 && readers_ == kMaxReaders);
    }
  }

#ifdef FLA_WGMMA
  FLA_DEVICE Stage& claim() {
    wait_signal(signals_.free[next_.stage], (next_.lap & 1) ^ 1);
    return stages_[next_.stage];
  }

  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) {
    copy_bulk(target, source, count * sizeof(Item), signals_.full[next_.stage]);
  }

  FLA_DEVICE void send() { arrive_signal(signals_.full[advance(next_)]); }

  FLA_DEVICE const Stage& acquire() {
    wait_signal(signals_.full[next_.stage], next_.lap & 1);
    return stages_[advance(next_)];
  }

  // Every thread arrives for its own reads; racecheck does not let one lane vouch for its warp's.
  FLA_DEVICE void release() { arrive_signal(signals_.free[advance(oldest_)]); }
#else
  FLA_DEVICE Stage& claim() {
    if (next_.lap > 0) sync_named(barrier(next_.stage, kMaxReaders), (readers_ + 1) * kWarpgroupSize);
    return stages_[next_.stage];
  }

  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) {
    start_copy(target, source, count);
  }

  FLA_DEVICE void send() {
    const int stage = advance(next_);
    commit_copies();
    wait_copies();
    for (int reader = 0; reader < readers_; ++reader)
      arrive_named(barrier(stage, reader), 2 * kWarpgroupSize);
  }

  FLA_DEVICE const Stage& acquire() {
    sync_named(barrier(next_.stage, role_), 2 * kWarpgroupSize);
    return stages_[advance(next_)];
  }

  FLA_DEVICE void release() {
    arrive_named(barrier(advance(oldest_), kMaxReaders), (readers_ + 1) * kWarpgroupSize);
  }
#endif

  // For an item with values that were loaded but are yet to be used. A bare arrival can overtake such loads,
  // and then so can the next bulk copy.
  FLA_DEVICE void release_after_reads() {
    publish_panels();
    release();
  }

  FLA_DEVICE void skip(int items) {
#pragma unroll 1
    for (int item = 0; item < items; ++item) {
      acquire();
      release();
    }
  }

  // A barrier for one reader's warps.
  FLA_DEVICE void sync_reader() const { sync_named(kReaderBarriers + role_, kWarpgroupSize); }

  // Readers that work `together` take turns at the tensor cores, so one's softmax runs under the other's
  // products.
  FLA_DEVICE void take_turn(bool together) const {
    if (together) sync_named(kTurnBarriers + role_, 2 * kWarpgroupSize);
  }

  FLA_DEVICE void pass_turn(bool together) const {
    if (together) arrive_named(kTurnBarriers + (role_ ^ 1), 2 * kWarpgroupSize);
  }

 private:
  // What one thread of each role has together at launch, out of a multiprocessor's 65,536.
  static constexpr int registers_of_all_roles(int resident) {
    return 65536 / (resident * kRingThreads) / 8 * 8 * (kMaxReaders + 1);
  }

  static constexpr int kReaderBarriers = 1, kTurnBarriers = kReaderBarriers + kMaxReaders;

  struct Cursor {
    int stage = 0, lap = 0;
  };

  // A stage has a named barrier for each reader, and one on which the loader waits.
  static FLA_DEVICE int barrier(int stage, int role) {
    return kTurnBarriers + kMaxReaders + stage * (kMaxReaders + 1) + role;
  }

  // Returns the stage that the cursor leaves.
  FLA_DEVICE int advance(Cursor& cursor) const {
    const int stage = cursor.stage;
    cursor = stage + 1 < count_ ? Cursor{stage + 1, cursor.lap} : Cursor{0, cursor.lap + 1};
    return stage;
  }

  RingSignals& signals_;
  Stage* stages_;
  int count_, readers_;
  int role_ = 0;
  Cursor next_, oldest_;
};

}  // namespace fla_verify::gpu::path
