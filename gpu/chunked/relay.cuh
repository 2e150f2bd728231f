// A ring of stages in shared memory, which a loading warpgroup fills and one or two others read.
//
//   loader   stage = claim();  store(...) its last results and finish_stores();  copy(...) or load(...);
//   send() reader   stage = acquire();  use it, and perhaps leave results in it;  release()
//
// The loader ends by claiming and retiring each stage. On sm_90a send() does not wait, and the copies signal
// the readers as they land. Elsewhere it waits for them, and the signals are named barriers.
#pragma once

#include "gpu/chunked/panel_map.cuh"
#include "gpu/chunked/panels.cuh"
#include "gpu/device/bulk.cuh"

namespace fla_verify::gpu::chunked {

inline constexpr int kMostStages = 3;
inline constexpr int kMostReaders = 2;
inline constexpr int kRelayThreads = (kMostReaders + 1) * kWarpgroupSize;
inline constexpr int kPanelAlignment = 1024;

struct RelaySignals {
  uint64_t full[kMostStages], free[kMostStages];
};

// Where a panel lies in a caller's tensor.
struct PanelPlace {
  TokenRange tokens;
  int head, panel;

  // Not `==`: ptxas 13.0 folds that into the clamp that made the length, and gets it wrong.
  FLA_DEVICE bool is_whole_chunk() const { return (pinned(tokens.length) & kChunk) != 0; }

  FLA_DEVICE GlobalMatrix in(const GlobalTensor& tensor) const {
    return tensor.tokens(tokens, head).from(0, kChunk * panel);
  }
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

  // From the workspace.
  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) {
    static_assert(sizeof(Item) % 16 == 0);
#ifdef FLA_WGMMA
    if (thread_in_group() == 0) copy_bulk(target, source, count * sizeof(Item), signals_.full[stage_]);
#else
    for (int byte = 16 * thread_in_group(); byte < count * int{sizeof(Item)}; byte += 16 * kWarpgroupSize) {
      copy_async(reinterpret_cast<char*>(target) + byte, reinterpret_cast<const char*>(source) + byte);
    }
#endif
  }

  // Panels side by side, from a caller's tensor. The copy engine takes them if it can.
  template <class T, int kPanels>
  FLA_DEVICE void load(TokenPanel<T> (&panels)[kPanels], const GlobalTensor& tensor,
                       [[maybe_unused]] const PanelMap& map, const PanelPlace& place, int count = kPanels) {
#ifdef FLA_WGMMA
    if (map.usable && place.is_whole_chunk()) {
      if (thread_in_group() != 0) return;
      const uint32_t signal = shared_address(&signals_.full[stage_]);
      asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(signal),
                   "r"(count * int{sizeof(TokenPanel<T>)})
                   : "memory");
#pragma unroll
      for (int n = 0; n < kPanels; ++n) {
        if (n >= count) break;
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, "
            "%4, %5}], [%6];" ::"r"(shared_address(panels + n)),
            "l"(&map), "r"(kChunk * (place.panel + n)), "r"(place.head), "r"(place.tokens.begin),
            "r"(place.tokens.batch), "r"(signal)
            : "memory");
      }
      return;
    }
#endif
    load_panels(panels, place.in(tensor), count);
  }

  // The other way.
  template <class T>
  FLA_DEVICE void store(const TokenPanel<T>* panels, const GlobalTensor& tensor,
                        [[maybe_unused]] const PanelMap& map, PanelPlace place, int count) {
#pragma unroll 1
    for (int n = 0; n < count; ++n, ++place.panel) {
#ifdef FLA_WGMMA
      if (map.usable && place.is_whole_chunk()) {
        if (thread_in_group() != 0) continue;
        if (n == 0) publish_panels();
        asm volatile(
            "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
                shared_address(panels + n)),
            "l"(&map), "r"(kChunk * place.panel), "r"(place.head), "r"(place.tokens.begin),
            "r"(place.tokens.batch)
            : "memory");
        continue;
      }
#endif
      store_panel(place.in(tensor), panels[n]);
    }
  }

  // After it the stored panels may be filled again.
  FLA_DEVICE void finish_stores() const {
#ifdef FLA_WGMMA
    asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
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

  FLA_DEVICE Stage& acquire() {
#ifdef FLA_WGMMA
    wait_signal(signals_.full[stage_], lap_ & 1);
    publish_panels();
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
