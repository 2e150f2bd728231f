// The backward's key side. A block of keys goes down the levels at which it lies in a left node. At each, its
// gradient comes back through the right sibling, whose queries, of every head in the group, then add to it:
//
//   dK <- dK P + dS^T X          dV += p^T dO          dG_j -= sum_i ds_ij
//
// dK as it arrives is left for the transforms' gradients, and the last one for the block's factors.
//
// Ownership
//   Block: 128 keys of one head, and a loader. Warpgroup: 64 of them. Level 0 is the first one's alone.
//
// Rounding to the inputs' type: p, dS and the copies of dK. The sums themselves stay in fp32.
#include "gpu/path_attn/gradient_walk.cuh"

namespace fla_verify::gpu::path {
namespace {

// Wide 16-bit heads leave no registers for the keys and values, which then stay in shared memory.
template <class T, int kPanels>
constexpr bool kKeysInSheets = sizeof(T) == 2 && kPanels > 1;

template <class T, int kPanels>
constexpr size_t kReservedBytes =
    kKeysInSheets<T, kPanels> ? sizeof(Sheet<T>) * kMaxReaders * 2 * kPanels : 0;

// The blocks of queries that the place's first block meets at a level. Zero or less for none.
FLA_DEVICE int sibling_blocks(const Place& at, int level) {
  return in_right_node(level, at.block) ? 0 : min(1 << level, at.blocks - sibling(level, at.block));
}

template <class T, int kPanels>
class KeyGradients {
 public:
  FLA_DEVICE KeyGradients(const Problem& p, ItemRing<T, kPanels>& ring) : p_(p), ring_(ring) {}

  FLA_DEVICE void run(const Place& at, int reader) {
    const int block = at.block + reader;
    if constexpr (kKeysInSheets<T, kPanels>) {
      k_ = reinterpret_cast<Sheet<T>*>(reserved_memory()) + reader * 2 * kPanels;
      v_ = k_ + kPanels;
    }
    receive(v_, reader);
#pragma unroll 1
    for (int level = p_.levels - 1; level >= reader; --level) {
      const int blocks = sibling_blocks(at, level);
      if (blocks <= 0) continue;
      receive(k_, reader);
      if (at.crossed(level, sibling(level, block))) {
        Sheet<T>* passed = p_.d_passed_keys.at<T>(p_.carried_entry(at, level, block));
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) write_sheet(passed[panel], dk_[panel]);
        pass_through<false, T>(dk_, ring_);
      }
#pragma unroll 1
      for (int member = 0; member < p_.group; ++member) {
        receive_gates(reader);
        visit_pairs<!kKeysInSheets<T, kPanels>>(ring_, blocks, level > 0, *this);
        add_row_sums(p_.d_gate_sums + p_.query_entry(at, at.head * p_.group + member, block) * kBlock,
                     d_gate_);
      }
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      p_.d_carried_keys.at(p_.key_entry(at, block))[panel].store(dk_[panel]);
      p_.d_values.at(p_.key_entry(at, block))[panel].store(dv_[panel]);
    }
    if (reader > 0) ring_.consumer_skip(1 + kPanels + 2 * p_.group);
  }

  // The steps of visit_pairs. Rows are keys here, and columns are queries.
  Strip weights, d_weights;

  FLA_DEVICE void start_scores(const Item<T, kPanels>& item) {
    Products<T>::begin();
    start_head_dots<kPanels>(weights, k_, item.heads[0]);
    Products<T>::commit();
    start_head_dots<kPanels>(d_weights, v_, item.heads[1]);
    Products<T>::commit();
    between_ = item.queries.before - through_;
  }

  FLA_DEVICE void weigh(const Item<T, kPanels>& item) {
    find_weights(weights, p_.logit_scale, {after_[0] + between_, after_[1] + between_}, item.queries.shift);
  }

  FLA_DEVICE void differentiate(const Item<T, kPanels>& item) {
    float sums[2] = {};
#pragma unroll
    for (int n = 0; n < kPanelBlocks; ++n) {
      const Accumulator offset = broadcast_columns(item.queries.offset + 16 * n);
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        d_weights[n].x[i] = weights[n].x[i] * fmaf(d_weights[n].x[i], p_.scale, offset.x[i]);
        sums[row_half(i)] += d_weights[n].x[i];
      }
    }
    d_gate_[0] -= sums[0];
    d_gate_[1] -= sums[1];
  }

  FLA_DEVICE void round() {
    assign(rounded_weights_, weights);
    assign(d_scores_, d_weights);
  }

  FLA_DEVICE void start_mix(const Item<T, kPanels>& item) {
    Products<T>::begin(dk_, dv_, rounded_weights_, d_scores_);
    start_head_mix(dv_, rounded_weights_, item.heads[1]);
    start_head_mix(dk_, d_scores_, item.heads[0]);
    Products<T>::commit();
  }

  FLA_DEVICE void wait_for_mix() { Products<T>::wait(dk_, dv_, rounded_weights_, d_scores_); }

 private:
  using Head = std::conditional_t<kKeysInSheets<T, kPanels>, Sheet<T>*, Operand<T>[kPanels]>;

  FLA_DEVICE void receive(Head& head, int reader) {
    const Sheet<T>* sheets = ring_.consumer_wait().heads[reader];
    if constexpr (kKeysInSheets<T, kPanels>) {
      Operand<T> rows[kPanels];
      assign_panels(rows, sheets);
      ring_.sync_reader();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) assign(head[panel], rows[panel]);
      publish_panels();
      ring_.sync_reader();
    } else {
      assign_panels(head, sheets);
      Products<T>::begin(head);
    }
    ring_.release_after_reads();
  }

  FLA_DEVICE void receive_gates(int reader) {
    const GateTerms& gates = ring_.consumer_wait().reader_gates[reader];
    through_ = gates.through;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      after_[half] = gates.after[strip_row(half)];
      d_gate_[half] = 0.0F;
    }
    ring_.release_after_reads();
  }

  const Problem& p_;
  ItemRing<T, kPanels>& ring_;
  Head k_, v_;
  Strip dk_[kPanels] = {}, dv_[kPanels] = {};
  Operand<T> rounded_weights_, d_scores_;
  float after_[2], d_gate_[2], between_;
  LongSum through_;
};

// The loader sends a head's gates for the readers' blocks, and then the right sibling's blocks.
template <class T, int kPanels>
FLA_DEVICE void send_queries(ItemRing<T, kPanels>& ring, const Problem& p, const Place& at, int head,
                             int level) {
  ring.copy(ring.producer_acquire().reader_gates, p.gates + p.query_entry(at, head, at.block), kMaxReaders);
  ring.producer_commit();
  const int first = sibling(level, at.block), blocks = sibling_blocks(at, level);
  const Sheet<T>* queries = p.level_queries.at<T>(p.level_entry(at, head, level, first));
  const int64_t entry = p.query_entry(at, head, first);
#pragma unroll 1
  for (int64_t block = 0; block < blocks; ++block) {
    auto& item = ring.producer_acquire();
    ring.copy(item.heads[0], queries + block * kPanels, kPanels);
    ring.copy(item.heads[1], p.d_outputs.at<T>(entry + block), kPanels);
    ring.copy(&item.queries, p.query_terms + entry + block);
    ring.producer_commit();
  }
}

template <class T, int kPanels>
__global__ void __launch_bounds__(kWalkThreads, 1) key_gradient_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const Place at = p.place(walk.order.place(block_index()), kMaxReaders);
  const int readers = min(kMaxReaders, at.blocks - 1 - at.block);  // the last block has no later queries
  if (readers <= 0) return;
  auto ring = make_ring<T, kPanels>(walk, readers, kReservedBytes<T, kPanels>);
  const auto load = [&] {
    send_heads(ring, p.values.at<T>(p.key_entry(at, at.block)), readers);
    for (int level = p.levels - 1; level >= 0; --level) {
      if (sibling_blocks(at, level) <= 0) continue;
      send_heads(ring, p.carried_keys.at<T>(p.carried_entry(at, level, at.block)), level > 0 ? readers : 1);
      const int first = sibling(level, at.block);
      if (at.crossed(level, first)) send_transform(ring, p, at, level, first);
      for (int member = 0; member < p.group; ++member)
        send_queries(ring, p, at, at.head * p.group + member, level);
    }
  };
  ring.template run<kKeysInSheets<T, kPanels> ? 240 : kReaderRegisters<T>>(
      load, [&](int reader) { KeyGradients<T, kPanels>(p, ring).run(at, reader); });
}

}  // namespace

void key_gradients(const Problem& p, Stream stream) {
  if (p.levels == 0) return;
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    launch_walk<T, kPanels>(key_gradient_kernel<T, kPanels>, p, 1, stream, kReservedBytes<T, kPanels>);
  });
}

}  // namespace fla_verify::gpu::path
