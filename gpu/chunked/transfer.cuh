// A warpgroup's copies between a chunk in global memory and shared memory. On sm_90a the copy engine makes
// those that it can, and ties them to a signal. The others are cp.async or plain stores.
#pragma once

#include "gpu/chunked/gate_panel.cuh"
#include "gpu/chunked/panel_map.cuh"
#include "gpu/device/bulk.cuh"

namespace fla_verify::gpu::chunked {

namespace detail {

// The engine moves boxes of 64 tokens and 128 bytes.
inline constexpr int kBoxBytes = 128 * kChunk;

template <class PanelType>
inline constexpr int kBoxes = sizeof(PanelType) / kBoxBytes;

// These two return whether the engine takes the copy.
template <int kMostPanels, class PanelType>
FLA_DEVICE bool load_boxes([[maybe_unused]] PanelType* panels, [[maybe_unused]] const PanelMap& map,
                           [[maybe_unused]] const PanelPlace& place, [[maybe_unused]] int count,
                           [[maybe_unused]] uint64_t& signal) {
#ifdef FLA_WGMMA
  if (!map.usable || !place.is_whole_chunk()) return false;
  if (thread_in_group() != 0) return true;
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&signal)),
               "r"(count * int{sizeof(PanelType)})
               : "memory");
#pragma unroll
  for (int n = 0; n < kMostPanels * kBoxes<PanelType>; ++n) {
    if (n >= count * kBoxes<PanelType>) break;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, "
        "%4, %5}], [%6];" ::"r"(shared_address(panels) + n * kBoxBytes),
        "l"(&map), "r"(kChunk * place.panel + kChunk / kBoxes<PanelType> * n), "r"(place.head),
        "r"(place.tokens.begin), "r"(place.tokens.batch), "r"(shared_address(&signal))
        : "memory");
  }
  return true;
#else
  return false;
#endif
}

template <class PanelType>
FLA_DEVICE bool store_boxes([[maybe_unused]] const PanelType* panels, [[maybe_unused]] const PanelMap& map,
                            [[maybe_unused]] const PanelPlace& place, [[maybe_unused]] int count) {
#ifdef FLA_WGMMA
  if (!map.usable || !place.is_whole_chunk()) return false;
  if (thread_in_group() != 0) return true;
  publish_panels();
#pragma unroll 1
  for (int n = 0; n < count * kBoxes<PanelType>; ++n) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
                     shared_address(panels) + n * kBoxBytes),
                 "l"(&map), "r"(kChunk * place.panel + kChunk / kBoxes<PanelType> * n), "r"(place.head),
                 "r"(place.tokens.begin), "r"(place.tokens.batch)
                 : "memory");
  }
  return true;
#else
  return false;
#endif
}

}  // namespace detail

// Starts loads that end on one signal.
class Loads {
 public:
  explicit FLA_DEVICE Loads(uint64_t& landed) : signal_(landed) {}

  // From the workspace.
  template <class Item>
  FLA_DEVICE void copy(Item* target, const Item* source, int count = 1) const {
    static_assert(sizeof(Item) % 16 == 0);
#ifdef FLA_WGMMA
    if (thread_in_group() == 0) copy_bulk(target, source, count * sizeof(Item), signal_);
#else
    for (int byte = 16 * thread_in_group(); byte < count * int{sizeof(Item)}; byte += 16 * kWarpgroupSize) {
      copy_async(reinterpret_cast<char*>(target) + byte, reinterpret_cast<const char*>(source) + byte);
    }
#endif
  }

  // Panels side by side, from a caller's tensor.
  template <class T, int kPanels>
  FLA_DEVICE void load(TokenPanel<T> (&panels)[kPanels], const GlobalTensor& tensor, const PanelMap& map,
                       const PanelPlace& place, int count = kPanels) const {
    if (!detail::load_boxes<kPanels>(panels, map, place, count, signal_))
      load_panels(panels, place.in(tensor), count);
  }

  template <class T>
  FLA_DEVICE void load(TokenPanel<T>& panel, const GlobalTensor& tensor, const PanelMap& map,
                       const PanelPlace& place) const {
    load(reinterpret_cast<TokenPanel<T>(&)[1]>(panel), tensor, map, place);
  }

  // A single gate, or none, is repeated for every channel.
  FLA_DEVICE void load(GatePanel& panel, const GlobalTensor& gates, const PanelMap& map,
                       const PanelPlace& place) const {
    if (detail::load_boxes<1>(&panel, map, place, 1, signal_)) return;
    if (gates.columns > 1) {
      load_gates(panel, place.in(gates));
    } else {
      repeat_gates(panel, gates.tokens(place.tokens, place.head));
    }
  }

 protected:
  FLA_DEVICE uint64_t& signal() const { return signal_; }

 private:
  uint64_t& signal_;
};

// The loads of a block that is one warpgroup, and waits for them itself.
class OwnLoads : public Loads {
 public:
  // A barrier must come before the first finish().
  explicit FLA_DEVICE OwnLoads(uint64_t& landed) : Loads(landed) {
#ifdef FLA_WGMMA
    if (thread_index() == 0) init_signal(landed, 1);
#endif
  }

  // Waits for all that were started, and is a barrier.
  FLA_DEVICE void finish() {
    commit_copies();
    wait_copies();
    finish_earlier();
  }

  // The same, if another's finish() has come since they were started. It leaves later loads on their way.
  FLA_DEVICE void finish_earlier() {
#ifdef FLA_WGMMA
    if (thread_index() == 0) arrive_signal(signal());
    wait_signal(signal(), phase_);
#endif
    phase_ ^= 1;
    sync_block();
  }

 private:
  int phase_ = 0;
};

// Starts writing `count` panels that lie side by side. A barrier must separate it from their writers.
template <class PanelType>
FLA_DEVICE void store_panels(const PanelType* panels, const GlobalTensor& tensor, const PanelMap& map,
                             PanelPlace place, int count = 1) {
  if (detail::store_boxes(panels, map, place, count)) return;
#pragma unroll 1
  for (int n = 0; n < count; ++n, ++place.panel) store_panel(place.in(tensor), panels[n]);
}

// After it and a barrier, the stored panels may be filled again.
FLA_DEVICE void wait_stores() {
#ifdef FLA_WGMMA
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
}

}  // namespace fla_verify::gpu::chunked
