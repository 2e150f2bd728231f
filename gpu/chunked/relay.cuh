// A ring of stages in shared memory, which a loading warpgroup fills and one or two others read.
//
//   loader   stage = claim();  store_panels() of its last results;  finish_stores();  loads();  send()
//   reader   stage = acquire();  use it, and perhaps leave results in it;  release()
//
// The loader ends by claiming and retiring each stage. On sm_90a send() does not wait, and the copies signal
// the readers as they land. Elsewhere it waits for them, and the signals are named barriers.
#pragma once

#include "gpu/chunked/transfer.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kMostStages = 3;
inline constexpr int kMostReaders = 2;
inline constexpr int kRelayThreads = (kMostReaders + 1) * kWarpgroupSize;
inline constexpr int kPanelAlignment = 1024;

struct RelaySignals {
  uint64_t full[kMostStages], free[kMostStages];
};

// Runs load() in the last warpgroup and read(reader) in the first `readers`, whose threads get kRegisters
// each.
template <int kRegisters = 232, class Load, class Read>
FLA_DEVICE void run_roles(int readers, Load load, Read read) {
  constexpr int kOfAllRoles = 504;
  sync_block();
  const int role = warpgroup_index();
  if (role == kMostReaders) {
    shrink_registers<kOfAllRoles - kMostReaders * kRegisters>();
    load();
  } else {
    grow_registers<kRegisters>();
    if (role < readers) read(role);
  }
}

template <class Stage>
class Relay {
 public:
  static constexpr int kBarriers = 2 * kMostStages + 1;

  // Every thread constructs it, before run_roles. It may use kBarriers named barriers from `first_barrier`
  // on.
  FLA_DEVICE Relay(RelaySignals& signals, char* stages, int stage_bytes, int count, int readers,
                   int first_barrier)
      : signals_(signals),
        stages_(stages),
        stage_bytes_(stage_bytes),
        count_(count),
        readers_(readers),
        first_barrier_(first_barrier) {
#ifdef FLA_WGMMA
    if (thread_index() < kMostStages) {
      init_signal(signals.full[thread_index()], kWarpgroupSize);
      init_signal(signals.free[thread_index()], readers * kWarpgroupSize);
    }
#endif
  }

  FLA_DEVICE Stage& claim() {
#ifdef FLA_WGMMA
    wait_signal(signals_.free[stage_], (lap_ & 1) ^ 1);
#else
    if (lap_ > 0) sync_named(first_barrier_ + kMostStages + stage_, threads());
#endif
    return current();
  }

  // Into the stage that is claimed.
  FLA_DEVICE Loads loads() const { return Loads(signals_.full[stage_]); }

  // After it the stored panels may be filled again.
  FLA_DEVICE void finish_stores() const {
    wait_stores();
    sync_named(first_barrier_ + 2 * kMostStages, kWarpgroupSize);
  }

  // Whether the stage that is claimed has been through the readers' hands.
  FLA_DEVICE bool is_used() const { return lap_ > 0; }

  FLA_DEVICE void send() {
#ifdef FLA_WGMMA
    sync_warp();
    asm volatile(
        "cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&signals_.full[stage_]))
        : "memory");
    arrive_signal(signals_.full[stage_]);
#else
    commit_copies();
    wait_copies();
    arrive_named(first_barrier_ + stage_, threads());
#endif
    advance();
  }

  // In place of send(), when nothing is left to load.
  FLA_DEVICE void retire() { advance(); }

  // Unless it is kForProducts, wgmma must not read the stage.
  template <bool kForProducts = true>
  FLA_DEVICE Stage& acquire() {
#ifdef FLA_WGMMA
    wait_signal(signals_.full[stage_], lap_ & 1);
    if constexpr (kForProducts) publish_panels();
#else
    sync_named(first_barrier_ + stage_, threads());
#endif
    return current();
  }

  FLA_DEVICE void release() {
#ifdef FLA_WGMMA
    arrive_signal(signals_.free[stage_]);
#else
    arrive_named(first_barrier_ + kMostStages + stage_, threads());
#endif
    advance();
  }

  // The stage that is claimed or acquired.
  FLA_DEVICE int index() const { return stage_; }
  FLA_DEVICE Stage& current() const { return *reinterpret_cast<Stage*>(stages_ + stage_ * stage_bytes_); }

 private:
  FLA_DEVICE int threads() const { return (readers_ + 1) * kWarpgroupSize; }
  FLA_DEVICE void advance() {
    if (++stage_ < count_) return;
    stage_ = 0;
    ++lap_;
  }

  RelaySignals& signals_;
  char* stages_;
  int stage_bytes_, count_, readers_, first_barrier_;
  int stage_ = 0, lap_ = 0;
};

}  // namespace fla_verify::gpu::chunked
