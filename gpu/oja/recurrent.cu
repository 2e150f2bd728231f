// The Oja rule token by token, with the state in registers. Bound by fp32 issue: 4 instructions for each
// element of S and token.
//
// Ownership
//   Block:  one (sequence, head) and up to kRows rows of S, whose recurrences are independent. If K needs
//   several
//           blocks, each writes its share of o to the workspace and a second kernel adds them in order.
//   Thread: a few rows and 8 columns. S v is summed across the lanes of a row by shuffles. S^T q is summed
//           across warps through shared memory, off the chain from one token to the next.
//
// Tokens go in batches of 8. Between batches warp w stores token w of the last one, converts token w of the
// next one to fp32, and starts fetching token w of the one after.
//
// Rounding: all arithmetic is fp32.
#include "gpu/core/check.h"
#include "gpu/core/runtime.h"
#include "gpu/oja/inputs.cuh"
#include "gpu/oja/kernels.h"
#include "gpu/recurrent/fold.cuh"

namespace fla_verify::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBatch = kWarps;
constexpr int kOwnColumns = 8;

template <int kRowLanes, int kThreadRows>
struct Shape {
  static constexpr int kLanes = kRowLanes;  // that share a row
  static constexpr int kOwnRows = kThreadRows;
  static constexpr int kColumns = kLanes * kOwnColumns;
  static constexpr int kRows = kThreads / kLanes * kOwnRows;

  static FLA_DEVICE int first_row() { return thread_index() / kLanes * kOwnRows; }
  // A thread's columns are two quads, so that neighbouring lanes touch neighbouring 16 bytes.
  static FLA_DEVICE int column(int own) { return own / 4 * 4 * kLanes + lane_index() % kLanes * 4 + own % 4; }
};

using NarrowShape = Shape<8, 2>;   // 64 x 64
using SquareShape = Shape<16, 8>;  // 128 x 128
using WideShape = Shape<32, 8>;    // 64 x 256

struct RecurrentParams {
  OjaInputs in;
  GlobalTensor o, final_state;
  GlobalTensor shares;  // of o, with `splits` heads for each of its heads; o itself if there is one
  int splits;
};

template <class S>
struct RecurrentShared {
  struct Staged {
    StagedRow<kMaxHeadSize> q, k, beta;
    StagedRow<S::kColumns> v, gate;
  } staged[kBatch];
  struct Token {
    float q[S::kRows], k[S::kRows], beta[S::kRows], v[S::kColumns], decay[S::kColumns];
  } tokens[kBatch];
  float partial[kBatch][kWarps][S::kColumns];
};

// Brings this warp's tokens of one head to shared memory.
template <class S>
class TokenFeed {
 public:
  FLA_DEVICE TokenFeed(RecurrentShared<S>& shared, const OjaInputs& in, const TokenRange& tokens, int head,
                       int first_row)
      : in_(in),
        staged_(shared.staged[warp_index()]),
        token_(shared.tokens[warp_index()]),
        q_(in.q.tokens(tokens, head / in.group)),
        k_(in.k.tokens(tokens, head / in.group)),
        v_(in.v.tokens(tokens, head)),
        gate_(in.gv.tokens(tokens, head)),
        beta_(in.beta.tokens(tokens, head)),
        head_(head),
        first_row_(first_row) {
    staged_.q.clear();
    staged_.k.clear();
    staged_.beta.clear();
    staged_.v.clear();
    staged_.gate.clear();
  }

  FLA_DEVICE void fetch(int t) {
    sync_warp();
    if (t >= v_.rows) return;
    staged_.q.fetch(q_, t);
    staged_.k.fetch(k_, t);
    staged_.v.fetch(v_, t);
    staged_.gate.fetch(gate_, t);
    if (in_.beta_per_channel) {
      staged_.beta.fetch(beta_, t);
    } else if (in_.beta.present()) {
      beta_bits_ = beta_.dtype == DType::kFp32
                       ? reinterpret_cast<const uint32_t*>(beta_.data)[t * beta_.row_stride]
                       : reinterpret_cast<const uint16_t*>(beta_.data)[t * beta_.row_stride];
    }
    commit_copies();
  }

  // Converts the token that was fetched last.
  FLA_DEVICE void convert() {
    wait_copies();
    sync_warp();
    const float q_factor = in_.normalize_q ? in_.scale / norm(staged_.q, q_.dtype) : in_.scale;
    const float k_factor = in_.normalize_k ? 1.0F / norm(staged_.k, k_.dtype) : 1.0F;
    const float common_beta = in_.beta_rule(scalar_beta());
    const int row = 4 * lane_index();
    if (row < S::kRows) {
      Quad q = staged_.q.quad(first_row_ + row, q_.dtype), k = staged_.k.quad(first_row_ + row, k_.dtype);
      Quad beta{{common_beta, common_beta, common_beta, common_beta}};
      for (float& x : q.x) x *= q_factor;
      for (float& x : k.x) x *= k_factor;
      if (in_.beta_per_channel) {
        beta = staged_.beta.quad(first_row_ + row, beta_.dtype);
        for (float& x : beta.x) x = in_.beta_rule(x);
      }
      write_quad(token_.q + row, DType::kFp32, q);
      write_quad(token_.k + row, DType::kFp32, k);
      write_quad(token_.beta + row, DType::kFp32, beta);
    }
    for (int column = 4 * lane_index(); column < S::kColumns; column += 4 * kWarpSize) {
      const Quad gates = staged_.gate.quad(column, gate_.dtype);
      write_quad(token_.v + column, DType::kFp32, staged_.v.quad(column, v_.dtype));
      write_quad(token_.decay + column, DType::kFp32, decays_of(in_.gate_rule, gates, head_, column));
    }
  }

 private:
  static FLA_DEVICE float norm(const StagedRow<kMaxHeadSize>& row, DType dtype) {
    const int column = 4 * lane_index();
    const float squares =
        row.quad(column, dtype).squares() + row.quad(column + kMaxHeadSize / 2, dtype).squares();
    return sqrtf(warp_sum(squares) + kNormEpsilon);
  }

  FLA_DEVICE float scalar_beta() const {
    if (beta_.dtype == DType::kFp32) return __uint_as_float(beta_bits_);
    return beta_.dtype == DType::kBf16 ? unpack<Bf16>(beta_bits_).x : unpack<Fp16>(beta_bits_).x;
  }

  const OjaInputs& in_;
  typename RecurrentShared<S>::Staged& staged_;
  typename RecurrentShared<S>::Token& token_;
  GlobalMatrix q_, k_, v_, gate_, beta_;
  int head_, first_row_;
  uint32_t beta_bits_ = 0;  // left unconverted, so that nothing waits for the load
};

template <class S>
struct State {
  float s[S::kOwnRows][kOwnColumns];

  template <class Move>
  FLA_DEVICE void for_each_quad(Move move) {
#pragma unroll
    for (int i = 0; i < 2 * S::kOwnRows; ++i)
      move(s[i / 2] + i % 2 * 4, S::first_row() + i / 2, S::column(i % 2 * 4));
  }

  FLA_DEVICE void load(GlobalMatrix state) {
    state.dtype = DType::kFp32;
    for_each_quad([&](float* x, int row, int column) {
      const Quad quad = load_quad(state, row, column);
      for (int i = 0; i < 4; ++i) x[i] = quad.x[i];
    });
  }

  FLA_DEVICE void store(GlobalMatrix state) {
    state.dtype = DType::kFp32;
    for_each_quad(
        [&](float* x, int row, int column) { store_quad(state, row, column, {{x[0], x[1], x[2], x[3]}}); });
  }

  static FLA_DEVICE void read_columns(float (&x)[kOwnColumns], const float* row) {
#pragma unroll
    for (int half = 0; half < kOwnColumns; half += 4) {
      const Quad quad = read_quad(row + S::column(half), DType::kFp32);
      for (int i = 0; i < 4; ++i) x[half + i] = quad.x[i];
    }
  }

  // Decays and writes the state, and leaves this warp's share of o in `partial`.
  FLA_DEVICE void step(const typename RecurrentShared<S>::Token& token, float* partial) {
    float v[kOwnColumns], decay[kOwnColumns], predicted[S::kOwnRows] = {}, o[kOwnColumns] = {};
    read_columns(v, token.v);
    read_columns(decay, token.decay);
#pragma unroll
    for (int c = 0; c < kOwnColumns; ++c) {
#pragma unroll
      for (int r = 0; r < S::kOwnRows; ++r) {
        s[r][c] *= decay[c];
        predicted[r] = fmaf(s[r][c], v[c], predicted[r]);
      }
    }

    // After the fold, each run of kCopies lanes holds the whole of S v for one row.
    constexpr int kCopies = S::kLanes / S::kOwnRows;
    fold_lanes<S::kOwnRows, S::kLanes / 2>(predicted);
    const int held = S::first_row() + lane_index() % S::kLanes / kCopies;
    const float correction = token.beta[held] * (token.k[held] - predicted[0]);
#pragma unroll
    for (int r = 0; r < S::kOwnRows; ++r) {
      const float u = shuffle(correction, (lane_index() & -S::kLanes) + r * kCopies),
                  q = token.q[S::first_row() + r];
#pragma unroll
      for (int c = 0; c < kOwnColumns; ++c) {
        s[r][c] = fmaf(u, v[c], s[r][c]);
        o[c] = fmaf(q, s[r][c], o[c]);
      }
    }

    constexpr int kKept = kOwnColumns * S::kLanes / kWarpSize;
    fold_lanes<kOwnColumns, kWarpSize / 2, S::kLanes>(o);
#pragma unroll
    for (int i = 0; i < kKept; i += 4) {
      float* target = partial + S::column(lane_index() / S::kLanes * kKept + i);
      if constexpr (kKept == 2) {
        as_vector<float2>(target) = {o[0], o[1]};
      } else {
        as_vector<float4>(target) = {o[i], o[i + 1], o[i + 2], o[i + 3]};
      }
    }
  }
};

template <int kColumns>
FLA_DEVICE void store_output(const GlobalMatrix& o, int t, const float (&partials)[kWarps][kColumns]) {
  for (int column = 4 * lane_index(); column < kColumns; column += 4 * kWarpSize) {
    Quad sum{};
#pragma unroll
    for (const auto& partial : partials) {
      const Quad quad = read_quad(partial + column, DType::kFp32);
      for (int i = 0; i < 4; ++i) sum.x[i] += quad.x[i];
    }
    store_quad(o, t, column, sum);
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads, S::kOwnRows > 2 ? 1 : 2)
    recurrent_kernel(const __grid_constant__ RecurrentParams p) {
  auto& shared = shared_memory<RecurrentShared<S>>();
  const int split = block_index() % p.splits, head = block_index() / p.splits % p.in.heads;
  const int sequence = block_index() / p.splits / p.in.heads, warp = warp_index();
  const TokenRange tokens = p.in.sequences.sequence(sequence);
  const GlobalMatrix o = p.shares.tokens(tokens, head * p.splits + split);
  const int64_t slot = p.in.slots.of(sequence);
  if (slot < 0) {
    for (int t = 0; t < tokens.length; ++t) store_quad(o, t, 4 * thread_index(), {});
    return;
  }

  TokenFeed<S> feed(shared, p.in, tokens, head, split * S::kRows);
  feed.fetch(warp);
  State<S> state;
  state.load(p.in.initial_state.state(slot, head).from(split * S::kRows));
  for (int first = 0; first < tokens.length; first += kBatch) {
    const int count = min(int{kBatch}, tokens.length - first);
    if (warp < count) feed.convert();
    feed.fetch(first + kBatch + warp);
    sync_block();
#pragma unroll 2
    for (int i = 0; i < count; ++i) state.step(shared.tokens[i], shared.partial[i][warp]);
    sync_block();
    if (warp < count) store_output(o, first + warp, shared.partial[warp]);
  }
  state.store(p.final_state.state(slot, head).from(split * S::kRows));
}

// A block adds the shares of one token; a warp, those of one head at a time.
__global__ void __launch_bounds__(kThreads) add_shares_kernel(const __grid_constant__ RecurrentParams p) {
  const TokenRange token{block_index() / p.in.sequences.tokens, block_index() % p.in.sequences.tokens, 1};
  for (int head = warp_index(); head < p.in.heads; head += kWarps) {
    for (int column = lane_index(); column < p.o.columns; column += kWarpSize) {
      float sum = 0.0F;
      for (int split = 0; split < p.splits; ++split)
        sum += p.shares.tokens(token, head * p.splits + split).load(0, column);
      p.o.tokens(token, head).store(0, column, sum);
    }
  }
}

// Calls use(shape) with the shape that covers V.
template <class Use>
auto with_shape(const OjaArgs& args, Use use) {
  const int64_t width = args.v.shape[3];
  return width <= NarrowShape::kColumns   ? use(NarrowShape{})
         : width <= SquareShape::kColumns ? use(SquareShape{})
                                          : use(WideShape{});
}

int count_splits(const OjaArgs& args) {
  return with_shape(args,
                    [&](auto shape) { return ceil_div(static_cast<int>(args.q.shape[3]), shape.kRows); });
}

Output shares_in(Arena& arena, const OjaArgs& args) {
  const int splits = count_splits(args);
  if (splits == 1) return args.o;
  const auto [batch, tokens, heads, width] = args.v.shape;
  void* data = arena.take<float>(batch * tokens * heads * splits * width);
  return dense(data, DType::kFp32, {batch, tokens, heads * splits, width});
}

}  // namespace

size_t recurrent_oja_workspace_bytes(const OjaArgs& args) {
  Arena arena;
  if (!is_oja_decode(args)) shares_in(arena, args);
  return arena.bytes();
}

void recurrent_oja(const OjaArgs& args, const Workspace& workspace, Stream stream) {
  if (is_oja_decode(args)) {
    decode_oja(args, stream);
    return;
  }
  Arena arena(workspace);
  const RecurrentParams p{OjaInputs(args), args.o, args.final_state, shares_in(arena, args),
                          count_splits(args)};
  const int64_t blocks = int64_t{p.in.sequences.count} * p.in.heads * p.splits;
  with_shape(args, [&]<class S>(S) {
    launch(recurrent_kernel<S>, {blocks, kThreads, sizeof(RecurrentShared<S>)}, stream, p);
  });
  if (p.splits > 1) launch(add_shares_kernel, {args.v.shape[0] * args.v.shape[1], kThreads}, stream, p);
  zero_unowned_tokens(p.in.sequences, {args.o}, stream);
}

}  // namespace fla_verify::gpu
