// scaled_dot_kkt in its usual form: aligned 16-bit keys, and chunks of 64 in fp32. A small call takes as long
// as one warp's instructions do, so this kernel has few: no other layout or type, no division, and results
// that go from the registers straight to memory.
//
// Ownership
//   Block: one warpgroup, for one chunk of one value head. Warp: 16 of its rows.
//
// Shared memory: 8 KB for each 64 channels. Rounding: as in kkt.cu.
#include <algorithm>
#include <bit>

#include "gpu/core/runtime.h"
#include "gpu/device/product.cuh"
#include "gpu/triangular/kkt.cuh"

namespace fla_verify::gpu {
namespace {

// Divides numbers below 2^31 with one multiplication.
struct Divisor {
  uint32_t value, shift, multiplier;

  explicit Divisor(int divisor)
      : value(divisor),
        shift(31 + std::bit_width(value - 1)),
        multiplier(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, value))) {}

  FLA_DEVICE uint32_t divide(uint32_t x) const {
    return static_cast<uint32_t>(uint64_t{multiplier} * x >> shift);
  }
};

// A tensor [B, T, H] or [B, T, H, D], with strides in bytes.
struct ByteRows {
  char* data;
  int64_t batch_stride;
  uint32_t token_stride, head_stride;

  static bool describes(const GlobalTensor& tensor) {
    const auto [least, most] = std::minmax(tensor.strides[1], tensor.strides[2]);
    return least >= 0 && most < 1 << 24;
  }

  explicit ByteRows(const GlobalTensor& tensor)
      : data(tensor.data),
        batch_stride(tensor.strides[0] * element_bytes(tensor.dtype)),
        token_stride(static_cast<uint32_t>(tensor.strides[1] * element_bytes(tensor.dtype))),
        head_stride(static_cast<uint32_t>(tensor.strides[2] * element_bytes(tensor.dtype))) {}

  // Pinned, or the compiler works the address out again for each access.
  FLA_DEVICE char* at(const TokenRange& tokens, uint32_t token, uint32_t head, uint32_t byte) const {
    return in_global_memory(pinned(data + static_cast<uint32_t>(tokens.batch) * batch_stride +
                                   uint64_t{head} * head_stride +
                                   uint64_t{tokens.begin + token} * token_stride + byte));
  }
};

struct DirectParams {
  Divisor heads, chunks, group;
  int channels, tokens;
  DType beta_type;
  ByteRows k, beta, A;
  Sequences sequences;
  GlobalTensor g;
};

template <class T, int kTiles>
struct DirectShared {
  SwizzledTile<T, kSquareSize> keys[kTiles];
  HeadWeights weights;
};

// Each 16 tokens lie in the tiles in this order, which gives a lane four neighbouring columns of the product.
FLA_DEVICE uint32_t token_in_row(uint32_t row) { return (row & ~14U) | (row & 6) * 2 | (row & 8) / 4; }

// A call is kPlain if it has neither packed sequences nor gates.
template <class T, int kTiles, bool kPlain>
__global__ void __launch_bounds__(kWarpgroupSize, 8)
    direct_kkt_kernel(const __grid_constant__ DirectParams p) {
  constexpr int kRowStep = kWarpgroupSize / 8;
  auto& shared = tile_memory<DirectShared<T, kTiles>>();
  const uint32_t thread = threadIdx.x, slot = p.heads.divide(blockIdx.x),
                 head = blockIdx.x - slot * p.heads.value;
  const uint32_t batch = p.chunks.divide(slot);
  const auto begin = static_cast<int>((slot - batch * p.chunks.value) * kSquareSize);
  TokenRange tokens{static_cast<int>(batch), begin, p.tokens - begin};  // those after the chunk too
  if (!kPlain && p.sequences.packed()) {
    tokens = p.sequences.chunk_of_warp(static_cast<int>(slot), kSquareSize).tokens;
    if (tokens.length == 0) return;
  }

  const auto row = static_cast<int>(thread / 8), channel = static_cast<int>(thread % 8 * 8);
  const auto token = static_cast<int>(token_in_row(row));
  const char* keys = p.k.at(tokens, token, p.group.divide(head), 2 * channel);
#pragma unroll
  for (int first = 0; first < kSquareSize; first += kRowStep, keys += kRowStep * p.k.token_stride) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const bool exists = first + token < tokens.length && tile * kTileWidth + channel < p.channels;
      copy_async(shared.keys[tile].at(row, channel) + first * kTileWidth, keys + 2 * tile * kTileWidth,
                 exists ? 16 : 0);
    }
  }
  commit_copies();
  // By way of shared memory, since ptxas moves a load into registers behind the wait for the keys.
  if (const int i = static_cast<int>(thread) - (kWarpgroupSize - kSquareSize); i >= 0) {
    const StoredNumber beta(p.beta.at(tokens, i, head, 0), p.beta_type, i < tokens.length);
    shared.weights.beta[i] = beta.get(p.beta_type);
  }

  // The lane has rows `own` and `own + 2`, and of each block the four columns from `column` on.
  const auto own =
      static_cast<int>(token_in_row(thread % kWarpgroupSize / kWarpSize * 16 + thread % kWarpSize / 4));
  const auto column = static_cast<int>(thread % 4 * 4);
  char* target = p.A.at(tokens, own, head, 4 * column);
  const bool gated = !kPlain && p.g.present();
  if (gated && warp_index() == 0) {
    const StoredPair gates(p.g.tokens(tokens, static_cast<int>(head)));
    shared.weights.gates.fill(gates.get(0, p.g.dtype), gates.get(1, p.g.dtype));
  }
  wait_copies();
  publish_tiles();
  sync_block();

  Fragment gram;
  begin_products();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
    start_product<T, Over::kColumns, Over::kColumns>(gram, shared.keys[tile], shared.keys[tile], tile > 0);
  commit_products();
  wait_products(gram);

#pragma unroll
  for (int half = 0; half < 2; ++half, target += 2 * p.A.token_stride) {
    const int i = own + 2 * half;
    if (i >= tokens.length) return;
    const float step = shared.weights.beta[i];
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n) {
      const auto element = [&](int e) {
        float dot = gram[n].x[2 * half + e % 2 + e / 2 * 4];
        if (gated) dot *= shared.weights.gates.decay(i, column + 16 * n + e);
        return __float_as_uint(16 * n + e - 2 * half < own - column ? step * dot : 0.0F);
      };
      store_vector(target + 16 * sizeof(float) * n, uint4{element(0), element(1), element(2), element(3)});
    }
  }
}

template <class T, int kTiles>
void launch_direct(const KktParams& p, Stream stream) {
  const Sequences& sequences = p.sequences;
  const Grid grid{sequences.chunk_slots(kSquareSize) * p.A.rows, kWarpgroupSize,
                  sizeof(DirectShared<T, kTiles>)};
  if (grid.blocks == 0 || sequences.tokens == 0) return;
  launch(sequences.packed() || p.g.present() ? direct_kkt_kernel<T, kTiles, false>
                                             : direct_kkt_kernel<T, kTiles, true>,
         grid, stream,
         {Divisor(p.A.rows), Divisor(ceil_div(sequences.tokens, kSquareSize)), Divisor(p.group), p.k.columns,
          sequences.tokens, p.beta.dtype, ByteRows(p.k), ByteRows(p.beta), ByteRows(p.A), sequences, p.g});
}

template <class T>
void launch_direct(const KktParams& p, Stream stream) {
  const int tiles = ceil_div(p.k.columns, kTileWidth);
  (tiles == 1 ? launch_direct<T, 1> : tiles == 2 ? launch_direct<T, 2> : launch_direct<T, 4>)(p, stream);
}

}  // namespace

bool suits_direct_kkt(const KktParams& p) {
  return p.k.dtype != DType::kFp32 && p.k.vectorized && p.k.columns % 8 == 0 && p.A.dtype == DType::kFp32 &&
         p.A.vectorized && p.A.columns == kSquareSize && ByteRows::describes(p.k) &&
         ByteRows::describes(p.beta) && ByteRows::describes(p.A);
}

void launch_direct_kkt(const KktParams& p, Stream stream) {
  if (p.k.dtype == DType::kBf16) {
    launch_direct<Bf16>(p, stream);
  } else {
    launch_direct<Fp16>(p, stream);
  }
}

}  // namespace fla_verify::gpu
