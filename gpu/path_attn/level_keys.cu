// The backward's key side at one level. The gradient of a left node's keys comes back through its right
// sibling, whose queries, of every head in the group, then add to it:
//
//   dK <- dK P + dS^T X          dV += p^T dO          dG_j -= sum_i ds_ij
//
// dK as it arrived is left for the level's transform gradients.
//
// Ownership
//   Block: 128 keys of one head (64 at level 0), and a loader. Warpgroup: 64 of them.
//
// Rounding to the inputs' type: p, dS and the copy of dK. The sums themselves stay in fp32.
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path {
namespace {

// Wide 16-bit heads leave no registers for the keys and values, which then stay in shared memory.
template <class T, int kPanels>
constexpr bool kKeysInSheets = sizeof(T) == 2 && kPanels > 1;

template <class T, int kPanels>
constexpr size_t kReservedBytes =
    kKeysInSheets<T, kPanels> ? sizeof(Sheet<T>) * kMaxReaders * 2 * kPanels : 0;

FLA_DEVICE int sibling_blocks(const Place& at, int level) {
  return min(1 << level, at.blocks - sibling(level, at.block));
}

template <class T, int kPanels>
class KeyGradients {
 public:
  FLA_DEVICE KeyGradients(const Walk& walk, ItemRing<T, kPanels>& ring)
      : p_(walk.p), level_(walk.level), ring_(ring) {}

  FLA_DEVICE void run(const Place& at, int reader) {
    const int block = at.block + reader;
    const Sheet<T>* keys = p_.carried_keys.at<T>(p_.carried_entry(at, level_, block));
    const Sheet<T>* values = p_.values.at<T>(p_.key_entry(at, block));
    if constexpr (kKeysInSheets<T, kPanels>) {
      k_ = reinterpret_cast<Sheet<T>*>(reserved_memory()) + reader * 2 * kPanels;
      v_ = k_ + kPanels;
      start_copy(k_, keys, kPanels);
      start_copy(v_, values, kPanels);
      commit_copies();
      resume(at, block);
      wait_copies();
      publish_panels();
      ring_.sync_reader();
    } else {
      assign_panels(k_, keys);
      assign_panels(v_, values);
      resume(at, block);
      Products<T>::begin(k_, v_);
    }
#pragma unroll 1
    for (int member = 0; member < p_.group; ++member) add_head(at, at.head * p_.group + member, block);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      p_.d_carried_keys.at(p_.key_entry(at, block))[panel].store(dk_[panel]);
      p_.d_values.at(p_.key_entry(at, block))[panel].store(dv_[panel]);
    }
  }

  // The steps of visit_blocks. Rows are keys here, and columns are queries.
  FLA_DEVICE void start_scores(const Item<T, kPanels>& item) {
    Products<T>::begin();
    start_head_dots<kPanels>(weights_, k_, item.heads[0]);
    start_head_dots<kPanels>(d_weights_, v_, item.heads[1]);
    Products<T>::commit();
    between_ = item.queries.before - through_;
  }

  FLA_DEVICE void wait_for_scores() { Products<T>::wait(weights_, d_weights_); }

  FLA_DEVICE void weigh(const Item<T, kPanels>& item) {
    find_weights(weights_, p_.logit_scale, {after_[0] + between_, after_[1] + between_}, item.queries.shift);
    assign(rounded_weights_, weights_);
    float sums[2] = {};
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
      const Accumulator offset = broadcast_columns(item.queries.offset + 16 * n);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        weights_[n].x[i] *= fmaf(d_weights_[n].x[i], p_.scale, offset.x[i]);
        sums[row_half(i)] += weights_[n].x[i];
      }
    }
    d_gate_[0] -= sums[0];
    d_gate_[1] -= sums[1];
    assign(d_scores_, weights_);
  }

  FLA_DEVICE void start_mix(const Item<T, kPanels>& item) {
    Products<T>::begin(dk_, dv_, rounded_weights_, d_scores_);
    start_head_mix(dv_, rounded_weights_, item.heads[1]);
    start_head_mix(dk_, d_scores_, item.heads[0]);
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_mix() { Products<T>::wait(dk_, dv_, rounded_weights_, d_scores_); }

 private:
  FLA_DEVICE void resume(const Place& at, int block) {
    const int64_t entry = p_.key_entry(at, block);
    const bool crossed = at.crossed(level_, sibling(level_, block));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      p_.d_carried_keys.at(entry)[panel].load(dk_[panel], crossed);
    if (crossed) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        write_sheet(p_.d_passed_keys.at<T>(entry)[panel], dk_[panel]);
      pass_through<false, T>(dk_, ring_);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) p_.d_values.at(entry)[panel].load(dv_[panel], crossed);
  }

  FLA_DEVICE void add_head(const Place& at, int head, int block) {
    const int64_t entry = p_.query_entry(at, head, block);
    float* d_gate_sums = p_.d_gate_sums + entry * kBlock;
    through_ = p_.gates[entry].through;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      after_[half] = p_.gates[entry].after[strip_row(half)];
      d_gate_[half] = lane_index() % 4 == 0 ? d_gate_sums[strip_row(half)] : 0.0F;
    }
    if (head + 1 < (at.head + 1) * p_.group) {
      prefetch_items(p_.gates + entry + p_.slots);
      prefetch_items(d_gate_sums + int64_t{p_.slots} * kBlock, kBlock);
    }
    visit_blocks<!kKeysInSheets<T, kPanels>>(ring_, sibling_blocks(at, level_), ring_.readers() > 1, *this);
    store_row_sums(d_gate_sums, d_gate_);
  }

  const Problem& p_;
  const int level_;
  ItemRing<T, kPanels>& ring_;
  std::conditional_t<kKeysInSheets<T, kPanels>, Sheet<T>*, Operand<T>[kPanels]> k_, v_;
  Strip dk_[kPanels], dv_[kPanels], weights_, d_weights_;
  Operand<T> rounded_weights_, d_scores_;
  float after_[2], d_gate_[2], between_;
  LongSum through_;
};

template <class T, int kPanels>
FLA_DEVICE void send_queries(ItemRing<T, kPanels>& ring, const Problem& p, const Place& at, int head,
                             int level) {
  const int first = sibling(level, at.block), blocks = sibling_blocks(at, level);
  const Sheet<T>* queries = p.level_queries.at<T>(p.level_entry(at, head, level, first));
  const int64_t entry = p.query_entry(at, head, first);
#pragma unroll 1
  for (int64_t block = 0; block < blocks; ++block) {
    auto& item = ring.claim();
    ring.copy(item.heads[0], queries + block * kPanels, kPanels);
    ring.copy(item.heads[1], p.d_outputs.at<T>(entry + block), kPanels);
    ring.copy(&item.queries, p.query_terms + entry + block);
    ring.send();
  }
}

template <class T, int kPanels>
__global__ void __launch_bounds__(kRingThreads, 1) key_gradient_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const int level = walk.level;
  const Place at = p.place(block_index(), kMaxReaders);
  const int first = sibling(level, at.block);
  if (first < at.block || first >= at.blocks) return;
  auto ring = make_ring<T, kPanels>(walk, readers_at(level), kReservedBytes<T, kPanels>);
  const auto load = [&] {
    if (at.crossed(level, first)) send_transform(ring, p, at, level, first);
    for (int member = 0; member < p.group; ++member)
      send_queries(ring, p, at, at.head * p.group + member, level);
  };
  ring.template run<kKeysInSheets<T, kPanels> ? 240 : kReaderRegisters<T>>(
      load, [&](int reader) { KeyGradients<T, kPanels>(walk, ring).run(at, reader); });
}

}  // namespace

void level_key_gradients(const Problem& p, int level, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    launch_walk<T, kPanels>(key_gradient_kernel<T, kPanels>, p.places(kMaxReaders), p, level, stream,
                            kReservedBytes<T, kPanels>);
  });
}

}  // namespace fla_verify::gpu::path
