// A block's gates as the right factor of one more step of the scores' product. The tensor cores then add each
// key's gate to its column, which spares the softmax a load and an addition for each weight.
#pragma once

#include "gpu/path_attn/square_tile.cuh"

namespace fla_verify::gpu::path_attention {

// Wide heads keep the tensor cores busy as it is.
constexpr bool has_gate_factor(int element_bytes, int tiles) { return element_bytes == 2 && tiles == 1; }

// In wgmma's layout without a swizzle: 8 values for each key, of which three add up to its gate.
struct GateFactor {
  uint4 pieces[kBlock];

  // The gate is a term of base-2 logits, and the scores are yet to be scaled. With a scale of 0 any finite
  // quotient will do.
  FLA_DEVICE void set(int key, float gate, float logit_scale) {
    const float whole = fmaxf(gate / logit_scale, -0x1p126F);
    const float high = to_float(from_float<Bf16>(whole)), middle = to_float(from_float<Bf16>(whole - high));
    pieces[key] = {pack<Bf16>(high, middle), pack<Bf16>(whole - high - middle, 0.0F), 0, 0};
  }

  // The left factor. The step has 16 terms, and the last 8 repeat the pieces.
  static FLA_DEVICE OperandA<Bf16> ones() { return {{0x3f803f80, 0x3f803f80, 0, 0}}; }

  // From shared memory, between begin_products and commit_products.
  FLA_DEVICE void start_adding(Fragment& scores, const OperandA<Bf16>& left) const {
#ifdef FLA_WGMMA
    constexpr uint64_t kBetweenGroups = 8;  // of 8 keys, in multiples of 16 bytes
    descriptor_mma<Over::kColumns, kTileBlocks>(
        scores, left, (shared_address(pieces) >> 4 & 0x3fff) | kBetweenGroups << 32, true);
#else
    const uint32_t* words = reinterpret_cast<const uint32_t*>(pieces) + lane_index();
#pragma unroll
    for (int n = 0; n < kTileBlocks; ++n)
      mma(scores[n], left, OperandB<Bf16>{{words[2 * n * kWarpSize], 0, words[(2 * n + 1) * kWarpSize], 0}});
#endif
  }
};

}  // namespace fla_verify::gpu::path_attention
