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
      Sheet<T>* own = reinterpret_cast<Sheet<T>*>(reserved_memory()) + reader * 2 * kPanels;
      start_copy(own, keys, kPanels);
      start_copy(own + kPanels, values, kPanels);
      commit_copies();
      resume(at, block);
      wait_copies();
      publish_panels();
      ring_.sync_reader();
      add_heads(at, block, own, own + kPanels);
    } else {
      Operand<T> k[kPanels], v[kPanels];
      assign_panels(k, keys);
      assign_panels(v, values);
      resume(at, block);
      Products<T>::begin(k, v);
      add_heads(at, block, k, v);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      p_.d_carried_keys.at(p_.key_entry(at, block))[panel].store(dk_[panel]);
      p_.d_values.at(p_.key_entry(at, block))[panel].store(dv_[panel]);
    }
  }

 private:
  FLA_DEVICE void resume(const Place& at, int block) {
    const int64_t entry = p_.key_entry(at, block);
    const bool crossed = at.crossed(level_, sibling(level_, block));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      p_.d_carried_keys.at(entry)[panel].load(dk_[panel], crossed);
    if (crossed) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) assign(p_.d_passed_keys.at<T>(entry)[panel], dk_[panel]);
      pass_through<false, T>(dk_, ring_);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) p_.d_values.at(entry)[panel].load(dv_[panel], crossed);
  }

  template <class Left>
  FLA_DEVICE void add_heads(const Place& at, int block, const Left* k, const Left* v) {
    const int blocks = sibling_blocks(at, level_);
#pragma unroll 1
    for (int member = 0; member < p_.group; ++member) {
      const int64_t entry = p_.query_entry(at, at.head * p_.group + member, block);
      const GateTerms& gates = p_.gates[entry];
      float* d_gate_sums = p_.d_gate_sums + entry * kBlock;
      const float after[2] = {gates.after[strip_row(0)], gates.after[strip_row(1)]};
      const double through = gates.through;
      float d_gate[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        d_gate[half] = lane_index() % 4 == 0 ? d_gate_sums[strip_row(half)] : 0.0F;
#pragma unroll 1
      for (int queries = 0; queries < blocks; ++queries) add_block(k, v, after, through, d_gate);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = warp_sum<4>(d_gate[half]);
        if (lane_index() % 4 == 0) d_gate_sums[strip_row(half)] = sum;
      }
    }
  }

  // Rows are keys here, and columns are queries.
  template <class Left>
  FLA_DEVICE void add_block(const Left* k, const Left* v, const float (&after)[2], double through,
                            float (&d_gate)[2]) {
    const auto& item = ring_.acquire();
    Strip weights, d_scores;
    Products<T>::begin();
    start_head_dots<kPanels>(weights, k, item.heads[0]);
    Products<T>::commit();
    start_head_dots<kPanels>(d_scores, v, item.heads[1]);
    Products<T>::commit();
    const auto between = static_cast<float>(item.queries.before - through);
    Products<T>::wait_for_earlier(weights);
    find_weights(weights, p_.logit_scale, {after[0] + between, after[1] + between}, item.queries.shift);
    Products<T>::wait(d_scores);
    float sums[2] = {};
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
      const Accumulator offset = broadcast_columns(item.queries.offset + 16 * n);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        d_scores[n].x[i] = weights[n].x[i] * fmaf(d_scores[n].x[i], p_.scale, offset.x[i]);
        sums[row_half(i)] += d_scores[n].x[i];
      }
    }
    d_gate[0] -= sums[0];
    d_gate[1] -= sums[1];
    Operand<T> rounded_weights, rounded;
    assign(rounded_weights, weights);
    assign(rounded, d_scores);
    Products<T>::begin(dk_, dv_, rounded_weights, rounded);
    start_head_mix(dv_, rounded_weights, item.heads[1]);
    start_head_mix(dk_, rounded, item.heads[0]);
    Products<T>::finish(dk_, dv_, rounded_weights, rounded);
    ring_.release();
  }

  const Problem& p_;
  const int level_;
  ItemRing<T, kPanels>& ring_;
  Strip dk_[kPanels], dv_[kPanels];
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
  ring.template run<sizeof(T) == 2>(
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
