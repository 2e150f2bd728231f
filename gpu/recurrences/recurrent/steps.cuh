// The six recurrences are one. For each token a memory M decays, learns to answer an address x with a target
// y, and is read:
//
//   D = M diag(exp g)        e = y - D x        u = beta e        M = D + u x^T
//
//                        M      x    y    e          o
//   Oja                  S      v    k    y - D x    M^T (scale q)
//   the delta rules      S^T    k    v    y - D x    M (scale q)
//   GLA                  S^T    k    v    y          M (scale q)
//
// So gates act on M's columns and beta on its rows, and the rows' recurrences are independent. The kernels in
// this folder work token by token in this form, in fp32.
#pragma once

#include <utility>

#include "gpu/recurrences/arguments.h"
#include "gpu/recurrences/preprocess/inputs.cuh"

namespace fla_verify::gpu::recurrent {

// A vector for each token and value head.
struct Vectors {
  GlobalTensor tensor;
  int group = 1;  // value heads that share one of the tensor's
  bool normalized = false;
  float scale = 1.0F;

  FLA_DEVICE GlobalMatrix of(const TokenRange& tokens, int head) const {
    return tensor.tokens(tokens, head / group);
  }

  // What to multiply a row by, given this lane's share of its squares.
  FLA_DEVICE float factor(float squares) const {
    return normalized ? scale / sqrtf(warp_sum(squares) + kNormEpsilon) : scale;
  }
};

// States [N, HV, K, V], with their last two axes ordered so that the contiguous one comes last.
struct Memories {
  GlobalTensor tensor;
  bool transposed = false;  // whether that gives M^T

  Memories() = default;
  Memories(Input states, bool holds_transposes) : transposed(holds_transposes) {
    if (states && states.strides[2] == 1 && states.strides[3] != 1) {
      std::swap(states.shape[2], states.shape[3]);
      std::swap(states.strides[2], states.strides[3]);
      transposed = !transposed;
    }
    tensor = states;
  }
};

struct Steps {
  bool reads_rows;  // o = M q, and M = S^T
  bool erases;
  Vectors q, x, y;
  GlobalTensor gate, beta;
  bool gate_per_channel, beta_per_channel;
  Memories initial, final;
  Sequences sequences;
  StateSlots slots;
  Checkpoints checkpoints;
  GateRule gate_rule;
  BetaRule beta_rule;
  int heads, rows, columns;

  explicit Steps(const RecurrenceArgs& args) : Steps(args, RecurrenceInputs(args)) {}

  Steps(const RecurrenceArgs& args, const RecurrenceInputs& in)
      : reads_rows(args.op != Recurrence::kGatedOjaRule),
        erases(traits_of(args.op).erases),
        q{in.q, in.group, in.normalize_q, in.scale},
        gate(in.g),
        beta(in.beta),
        gate_per_channel(args.g.rank == 4),
        beta_per_channel(in.beta_per_channel),
        initial(args.initial_state, reads_rows),
        final(stores_final_state(args) ? Input(args.final_state) : Input{}, reads_rows),
        sequences(in.sequences),
        slots(in.slots),
        checkpoints(in.checkpoints),
        gate_rule(in.gate_rule),
        beta_rule(in.beta_rule),
        heads(in.heads) {
    const Vectors k{in.k, in.group, in.normalize_k}, v{in.v};
    x = reads_rows ? k : v;
    y = reads_rows ? v : k;
    rows = y.tensor.columns;
    columns = x.tensor.columns;
  }

  FLA_DEVICE float erased(float predicted) const { return erases ? predicted : 0.0F; }
};

FLA_OUTLINED Quad activate_quad(const GateRule& rule, Quad gates, int count, int head, int column) {
  const float rate = rule.rate(head);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) gates.x[i] = rule.log_decay(gates.x[i] + rule.bias(head, column + i), rate);
  }
  return gates;
}

// The decays of four columns. With one gate for the head, it is gates.x[0].
FLA_DEVICE Quad decays_of(const Steps& in, Quad gates, int head, int column) {
  if (in.gate_rule.raw())
    gates = activate_quad(in.gate_rule, gates, in.gate_per_channel ? 4 : 1, head,
                          in.gate_per_channel ? column : 0);
  const float first = decay_of(gates.x[0]);
  if (!in.gate_per_channel) return {{first, first, first, first}};
  return {{first, decay_of(gates.x[1]), decay_of(gates.x[2]), decay_of(gates.x[3])}};
}

// Consecutive floats, moved in the widest accesses.
template <int kCount>
struct alignas(kCount >= 4 ? 16 : 4 * kCount) Run {
  float x[kCount];
};

template <int kCount>
FLA_DEVICE Run<kCount> run_at(const float* values) {
  return *reinterpret_cast<const Run<kCount>*>(values);
}

// A thread's rectangle of a memory, in registers. Its corner is a multiple of its size.
template <int kRows, int kColumns>
struct Patch {
  float m[kRows][kColumns];

  template <class Visit>
  static FLA_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) visit(i / kColumns, i % kColumns);
  }

  // A negative slot reads as zero, and ignores a store.
  FLA_DEVICE void load(const Memories& memories, int64_t slot, int head, int row, int column) {
    move<true>(memories, slot, head, row, column);
  }

  FLA_DEVICE void store(const Memories& memories, int64_t slot, int head, int row, int column) {
    move<false>(memories, slot, head, row, column);
  }

  FLA_DEVICE void decay(const Run<kColumns>& factors) {
    for_each([&](int r, int c) { m[r][c] *= factors.x[c]; });
  }

  // += sign left right^T
  FLA_DEVICE void add(const Run<kRows>& left, const Run<kColumns>& right, float sign = 1.0F) {
    for_each([&](int r, int c) { m[r][c] = fmaf(sign * left.x[r], right.x[c], m[r][c]); });
  }

  // sums += M right
  FLA_DEVICE void add_row_sums(float* sums, const Run<kColumns>& right) const {
    for_each([&](int r, int c) { sums[r] = fmaf(m[r][c], right.x[c], sums[r]); });
  }

  // sums += sign M^T left
  FLA_DEVICE void add_column_sums(float* sums, const Run<kRows>& left, float sign = 1.0F) const {
    for_each([&](int r, int c) { sums[c] = fmaf(m[r][c], sign * left.x[r], sums[c]); });
  }

 private:
  template <bool kLoad>
  FLA_DEVICE void move(const Memories& memories, int64_t slot, int head, int row, int column) {
    const GlobalMatrix stored = memories.tensor.state(slot, head);
    const bool flipped = memories.transposed;
    const int64_t row_stride = flipped ? stored.column_stride : stored.row_stride;
    const int64_t column_stride = flipped ? stored.row_stride : stored.column_stride;
    const int rows = slot < 0 ? 0 : (flipped ? stored.columns : stored.rows) - row,
              columns = (flipped ? stored.rows : stored.columns) - column;
    char* corner = stored.data + (row * row_stride + column * column_stride) * element_bytes(stored.dtype);
    if (stored.vectorized && rows >= kRows && columns >= kColumns && (flipped ? kRows : kColumns) % 4 == 0) {
      with_type(stored.dtype, [&]<class T>(T) {
        T* first = reinterpret_cast<T*>(corner);
        flipped ? move_quads<kLoad, true>(first, stored.row_stride)
                : move_quads<kLoad, false>(first, stored.row_stride);
      });
      return;
    }
    for_each([&](int r, int c) {
      const bool inside = r < rows && c < columns;
      const int64_t at = r * row_stride + c * column_stride;
      if (kLoad) m[r][c] = inside ? load_float(corner, stored.dtype, at) : 0.0F;
      if (!kLoad && inside) store_float(corner, stored.dtype, at, m[r][c]);
    });
  }

  // The patch lies in memory as lines `pitch` apart: its rows or, if it is flipped, its columns.
  template <bool kLoad, bool kFlipped, class T>
  FLA_DEVICE void move_quads(T* corner, int64_t pitch) {
    constexpr int kLength = kFlipped ? kRows : kColumns;
    if constexpr (kLength % 4 == 0) {
#pragma unroll
      for (int n = 0; n < kRows * kColumns; n += 4) {
        const int line = n / kLength, first = n % kLength;
        Quad quad = kLoad ? read_quad(corner + line * pitch + first, kDTypeOf<T>) : Quad{};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& element = kFlipped ? m[first + i][line] : m[line][first + i];
          kLoad ? element = quad.x[i] : quad.x[i] = element;
        }
        if (!kLoad) write_quad(corner + line * pitch + first, kDTypeOf<T>, quad);
      }
    }
  }
};

}  // namespace fla_verify::gpu::recurrent
