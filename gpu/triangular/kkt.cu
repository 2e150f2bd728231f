// A = strict_lower(diag(beta) K K^T * decay) for each chunk. Memory-bound: it reads k once and writes A once.
//
// Ownership
//   Block: 64 tokens of one sequence (1, 2 or 4 chunks) and one value head. A group's blocks are
//          neighbours, so its keys come from memory once.
//   Warp:  16 rows of the Gram matrix, from its chunk's first column to the diagonal, in 32 registers.
//
// Shared memory: 19 kB, so that many blocks are in flight. The result reuses the keys' tile, and leaves it in
// whole 256-byte rows.
//
// Rounding: none but the result's own. 16-bit keys multiply exactly on the tensor cores, with fp32 sums; fp32
// keys use fp32 multiply-adds.
#include "gpu/triangular/kkt.h"

#include "gpu/core/check.h"
#include "gpu/core/runtime.h"
#include "gpu/device/decay.cuh"
#include "gpu/device/mma.cuh"
#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu {
namespace {

constexpr int kTokens = 64;
constexpr int kBlocks = kTokens / 16;
constexpr int kThreads = kBlocks * kWarpSize;
constexpr int kMaxKeySize = 256;

struct KktParams {
  GlobalTensor k, beta, g, A;
  Sequences sequences;
  int group;  // value heads for each key head
};

template <class T>
struct KktShared {
  using Keys = Tile<T, kTokens, 256 / sizeof(T)>;
  union {
    Keys keys;
    Tile<float, kTokens, kTokens, 8> result;
  };
  GateSums gates;
};

// gram[b] += K[own rows] K[block b]^T over the tile's first `width` channels, for b from `first` to the
// diagonal.
template <class Keys>
FLA_DEVICE void add_gram(Accumulator (&gram)[kBlocks], const Keys& keys, int width, int first) {
  const int warp = warp_index();
  if constexpr (std::is_same_v<typename Keys::Element, float>) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (b < first || b > warp) continue;
      for (int c = 0; c < width; c += 4) {
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i) {
          const float4 x = as_vector<float4>(keys.at(16 * warp + Accumulator::row(i), c));
          const float4 y = as_vector<float4>(keys.at(16 * b + Accumulator::column(i), c));
          gram[b].x[i] += (x.x * y.x + x.y * y.y) + (x.z * y.z + x.w * y.w);
        }
      }
    }
  } else {
#pragma unroll 2
    for (int c = 0; c < width; c += 16) {
      const auto own = load_a(keys, 16 * warp, c);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        if (b >= first && b <= warp) mma(gram[b], own, load_b(keys, 16 * b, c));
      }
    }
  }
}

// What a thread needs of one value head: the betas of its two rows, and in warp 0 two gates.
struct HeadScalars {
  float beta[2], gate[2];
};

FLA_DEVICE HeadScalars load_scalars(const KktParams& p, const TokenRange& tokens, int head) {
  const GlobalMatrix beta = p.beta.tokens(tokens, head);
  const int row = 16 * warp_index() + Accumulator::row(0);
  HeadScalars scalars{.beta = {beta.load(row), beta.load(row + 8)}};
  if (p.g.present() && warp_index() == 0) {
    const GlobalMatrix g = p.g.tokens(tokens, head);
    scalars.gate[0] = g.load(2 * lane_index());
    scalars.gate[1] = g.load(2 * lane_index() + 1);
  }
  return scalars;
}

// Turns block b of the warp's rows of the Gram matrix into that block of A.
FLA_DEVICE void weigh(Accumulator& block, int b, const HeadScalars& scalars, const GateSums* gates) {
  if (gates != nullptr) {
#pragma unroll
    for (int i = 0; i < Accumulator::kSize; ++i) {
      block.x[i] *= gates->decay(16 * warp_index() + Accumulator::row(i), 16 * b + Accumulator::column(i));
    }
  }
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) {
    const bool below = b < warp_index() || Accumulator::column(i) < Accumulator::row(i);
    block.x[i] = below ? scalars.beta[i / 2 % 2] * block.x[i] : 0.0F;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 7) kkt_kernel(const __grid_constant__ KktParams p) {
  using Keys = typename KktShared<T>::Keys;
  auto& shared = shared_memory<KktShared<T>>();
  const int head = block_index() % p.A.rows, warp = warp_index();
  const TokenRange tokens = p.sequences.chunk(block_index() / p.A.rows, kTokens).tokens;
  if (tokens.length == 0) return;
  const int chunk_blocks = p.A.columns / 16, first = warp & -chunk_blocks;

  // The Gram matrix, one tile of channels at a time.
  const GlobalMatrix keys = p.k.tokens(tokens, head / p.group);
  Accumulator gram[kBlocks] = {};
  HeadScalars scalars{};
#pragma unroll 1
  for (int channel = 0; channel < keys.columns; channel += Keys::kColumns) {
    load_tile<kThreads>(shared.keys, keys.from(0, channel));
    commit_copies();
    if (channel == 0) scalars = load_scalars(p, tokens, head);
    wait_copies();
    sync_block();
    add_gram(gram, shared.keys, min(keys.columns - channel, int{Keys::kColumns}), first);
    sync_block();
  }

  if (p.g.present()) {
    if (warp == 0) shared.gates.fill(scalars.gate[0], scalars.gate[1]);
    sync_block();
  }
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    if (b < first || b >= first + chunk_blocks) continue;
    if (b <= warp) weigh(gram[b], b, scalars, p.g.present() ? &shared.gates : nullptr);
    store_block(shared.result, 16 * warp, 16 * (b - first), gram[b]);
  }
  sync_warp();
  store_tile<kWarpSize>(p.A.tokens(tokens, head).from(16 * warp), tile_rows<16>(shared.result, 16 * warp),
                        lane_index());
}

template <class T>
void launch_kkt(const KktParams& p, Stream stream) {
  launch(kkt_kernel<T>, {p.sequences.chunk_slots(kTokens) * p.A.rows, kThreads, sizeof(KktShared<T>)}, stream,
         p);
}

}  // namespace

void check(const KktArgs& args) {
  const Checker check("scaled_dot_kkt");
  check.input("k", args.k, {{"B"}, {"T"}, {"H"}, {"K"}}, kFloatTypes);
  const Axis batch{"B", args.k.shape[0]}, tokens{"T", args.k.shape[1]};
  check.input("beta", args.beta, {batch, tokens, {"HV"}}, kFloatTypes);
  const Axis heads{"HV", args.beta.shape[2]};
  check.head_groups(heads, {"H", args.k.shape[2]});
  check.optional_input("g", args.g, {batch, tokens, heads}, kFloatTypes);
  check.output("A", args.A, {batch, tokens, heads, {"C"}}, kFloatTypes);
  check.sequences(args.cu_seqlens, batch.size, tokens.size);
  check.head_size({"K", args.k.shape[3]}, kMaxKeySize);
  const int64_t chunk_size = args.A.shape[3];
  if (chunk_size != 16 && chunk_size != 32 && chunk_size != 64) {
    check.unsupported("A's last axis, the chunk size, is " + std::to_string(chunk_size) + ".",
                      "the kernel tiles 64 tokens with whole 16x16 blocks.",
                      "use a chunk size of 16, 32 or 64.");
  }
}

void scaled_dot_kkt(const KktArgs& args, Stream stream) {
  check(args);
  const KktParams params{.k = args.k,
                         .beta = args.beta,
                         .g = args.g,
                         .A = args.A,
                         .sequences = {args.cu_seqlens, args.k.shape[0], args.k.shape[1]},
                         .group = static_cast<int>(args.beta.shape[2] / args.k.shape[2])};
  if (args.k.dtype == DType::kBf16) launch_kkt<Bf16>(params, stream);
  if (args.k.dtype == DType::kFp16) launch_kkt<Fp16>(params, stream);
  if (args.k.dtype == DType::kFp32) launch_kkt<float>(params, stream);
  zero_unowned_tokens(params.sequences, {args.A}, stream);
}

}  // namespace fla_verify::gpu
