// One step of the Oja rule for each sequence. Memory-bound: the state streams through registers once.
//
// Ownership
//   Block: one (sequence, head).  Warp: a few rows of S at a time, whose recurrences are independent.
//   Lane:  4 columns in every 128. Each warp sums o over its rows; the block adds the warps in order.
//   A packed sequence that has more tokens after all takes further passes, through final_state. Every element
//   of the state is only ever touched by one thread, so the update may be in place.
//
// Rounding: all arithmetic is fp32.
#include "gpu/core/runtime.h"
#include "gpu/oja/inputs.cuh"
#include "gpu/oja/kernels.h"

namespace fla_verify::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPanel = 4 * kWarpSize;  // channels that a warp covers with one quad for each lane
constexpr int kQuadsInFlight = 8;      // for each thread
constexpr int kMinBlocks = 5;

struct DecodeParams {
  OjaInputs in;
  GlobalTensor o, final_state;
};

struct alignas(16) DecodeShared {
  float q[kMaxHeadSize], k[kMaxHeadSize], beta[kMaxHeadSize], v[kMaxHeadSize], decay[kMaxHeadSize];
  float partial[kWarps][kMaxHeadSize];
};

// Each warp brings one or two of the token's vectors to shared memory.
FLA_DEVICE void prepare_token(DecodeShared& shared, const OjaInputs& in, const TokenRange& token, int head) {
  static_assert(kWarps >= 4);
  const int warp = warp_index(), column = 4 * lane_index();
  if (warp < 2) {
    const GlobalMatrix row = (warp == 0 ? in.q : in.k).tokens(token, head / in.group);
    Quad quads[] = {load_quad(row, 0, column), load_quad(row, 0, column + kPanel)};
    float factor = warp == 0 ? in.scale : 1.0F;
    if (warp == 0 ? in.normalize_q : in.normalize_k) {
      factor /= sqrtf(warp_sum(quads[0].squares() + quads[1].squares()) + kNormEpsilon);
    }
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      for (float& x : quads[panel].x) x *= factor;
      write_quad((warp == 0 ? shared.q : shared.k) + column + panel * kPanel, DType::kFp32, quads[panel]);
    }
  } else if (warp == 2) {
    for (int c = column; c < round_up(in.v.columns, kPanel); c += kPanel) {
      const Quad v = load_quad(in.v.tokens(token, head), 0, c),
                 gates = load_quad(in.gv.tokens(token, head), 0, c);
      write_quad(shared.v + c, DType::kFp32, v);
      write_quad(shared.decay + c, DType::kFp32, decays_of(in.gate_rule, gates, head, c));
    }
  } else if (warp == 3) {
    const GlobalMatrix beta = in.beta.tokens(token, head);
    const float common = in.beta_rule(beta.load(0));
    for (int c = lane_index(); c < kMaxHeadSize; c += kWarpSize) {
      shared.beta[c] = in.beta_per_channel ? in.beta_rule(beta.load(0, c)) : common;
    }
  }
}

// Some rows of a state, in registers.
template <int kPanels>
struct StateRows {
  static constexpr int kRows = kQuadsInFlight / kPanels;
  Quad quads[kRows][kPanels];

  static FLA_DEVICE bool whole(const GlobalMatrix& state, int first) {
    return state.vectorized && state.columns == kPanels * kPanel && first + kRows <= state.rows;
  }

  // Calls move(quad, row, column) for each of this lane's quads.
  template <class Move>
  FLA_DEVICE void for_each(int first, Move move) {
#pragma unroll
    for (int i = 0; i < kQuadsInFlight; ++i) {
      move(quads[i / kPanels][i % kPanels], first + i / kPanels, i % kPanels * kPanel + 4 * lane_index());
    }
  }

  FLA_DEVICE void load(GlobalMatrix state, int first) {
    state.dtype = DType::kFp32;
    if (whole(state, first)) {
      for_each(first, [&](Quad& quad, int row, int column) {
        quad = read_quad(reinterpret_cast<const float*>(state.data) + row * state.row_stride + column,
                         DType::kFp32);
      });
    } else {
      for_each(first, [&](Quad& quad, int row, int column) { quad = load_quad(state, row, column); });
    }
  }

  FLA_DEVICE void store(GlobalMatrix state, int first) {
    state.dtype = DType::kFp32;
    if (whole(state, first)) {
      for_each(first, [&](Quad& quad, int row, int column) {
        write_quad(reinterpret_cast<float*>(state.data) + row * state.row_stride + column, DType::kFp32,
                   quad);
      });
    } else {
      for_each(first, [&](Quad& quad, int row, int column) { store_quad(state, row, column, quad); });
    }
  }

  // Decays, writes and reads these rows; `o` gains their share.
  FLA_DEVICE void step(const DecodeShared& shared, int first, Quad (&o)[kPanels]) {
    Quad v[kPanels], decay[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      v[panel] = read_quad(shared.v + panel * kPanel + 4 * lane_index(), DType::kFp32);
      decay[panel] = read_quad(shared.decay + panel * kPanel + 4 * lane_index(), DType::kFp32);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float predicted = 0.0F;
#pragma unroll
      for (int c = 0; c < 4 * kPanels; ++c) {
        float& s = quads[r][c / 4].x[c % 4];
        s *= decay[c / 4].x[c % 4];
        predicted = fmaf(s, v[c / 4].x[c % 4], predicted);
      }
      const float u = shared.beta[first + r] * (shared.k[first + r] - warp_sum(predicted));
#pragma unroll
      for (int c = 0; c < 4 * kPanels; ++c) {
        float& s = quads[r][c / 4].x[c % 4];
        s = fmaf(u, v[c / 4].x[c % 4], s);
        o[c / 4].x[c % 4] = fmaf(shared.q[first + r], s, o[c / 4].x[c % 4]);
      }
    }
  }
};

template <int kPanels>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    decode_kernel(const __grid_constant__ DecodeParams p) {
  constexpr int kRows = StateRows<kPanels>::kRows;
  auto& shared = shared_memory<DecodeShared>();
  const int sequence = block_index() / p.in.heads, head = block_index() % p.in.heads;
  const TokenRange tokens = p.in.sequences.sequence(sequence);
  const int64_t slot = p.in.slots.of(sequence);
  if (slot < 0) {
    const GlobalMatrix o = p.o.tokens(tokens, head);
    for (int t = 0; t < tokens.length; ++t) store_quad(o, t, 4 * thread_index(), {});
    return;
  }

  // An empty sequence makes one pass too, which only copies its state.
  for (int t = 0; t < max(tokens.length, 1); ++t) {
    const GlobalMatrix source = (t == 0 ? p.in.initial_state : p.final_state).state(slot, head);
    const TokenRange token = tokens.part(t, 1);
    StateRows<kPanels> rows;
    rows.load(source, warp_index() * kRows);
    prepare_token(shared, p.in, token, head);
    sync_block();

    Quad o[kPanels] = {};
    for (int first = warp_index() * kRows; first < p.in.q.columns; first += kWarps * kRows) {
      if (token.length > 0) rows.step(shared, first, o);
      rows.store(p.final_state.state(slot, head), first);
      if (first + kWarps * kRows < p.in.q.columns) rows.load(source, first + kWarps * kRows);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      write_quad(shared.partial[warp_index()] + panel * kPanel + 4 * lane_index(), DType::kFp32, o[panel]);
    }
    sync_block();
    for (int column = thread_index(); column < p.o.columns; column += kThreads) {
      float sum = 0.0F;
      for (const auto& partial : shared.partial) sum += partial[column];
      p.o.tokens(token, head).store(0, column, sum);
    }
  }
}

}  // namespace

bool is_oja_decode(const OjaArgs& args) {
  const int64_t tokens = args.q.shape[1];
  return tokens <= 1 || (args.cu_seqlens && args.final_state && tokens < args.cu_seqlens.shape[0]);
}

void decode_oja(const OjaArgs& args, Stream stream) {
  const DecodeParams params{OjaInputs(args), args.o, args.final_state};
  const Grid grid{int64_t{params.in.sequences.count} * params.in.heads, kThreads, sizeof(DecodeShared)};
  launch(params.o.columns <= kPanel ? decode_kernel<1> : decode_kernel<2>, grid, stream, params);
  zero_unowned_tokens(params.in.sequences, {args.o}, stream);
}

}  // namespace fla_verify::gpu
