// A state in one warpgroup's registers, transposed: a warp has 16 value columns as its rows, and a block for
// each slot of features.
//
// One more block holds the moments: 64 rows of the feature tile times y. The rows of c y give the second
// moment, and a row of c gives the first. Going forward c is 1, so these are among the features.
//
// With fp16 the sums lack the scale factors of the latest chunk's features, and are converted for each new
// chunk.
#pragma once

#include "gpu/based/feature_tile.cuh"

namespace fla_verify::gpu::based_attention {

// In the form that Results reads: a row for each feature, weighted and rounded.
template <class T>
struct alignas(1024) StateCopy {
  SwizzledTile<T, kFeatures> values[1];
  Moments moments;
  ScaleFactors scale_factors;
};

// Each thread's registers, parked in the workspace.
struct StoredState {
  static constexpr int kBlocks = kSlots + 1;
  float4 vectors[2 * kBlocks][kWarpgroupSize];
};

template <class T, bool kReverse>
class RunningState {
 public:
  // Adds a chunk; or with `restart`, begins with it.
  FLA_DEVICE void add(const Others<1, 1, T>& chunk, const FeatureTile<T>& phi,
                      const ScaleFactors& scale_factors, bool restart) {
    convert(scale_factors);
    begin_products(blocks_);
#pragma unroll
    for (int token = 0; token < kChunk; token += 16)
      start_products(blocks_, chunk, phi, token, token > 0 || !restart);
    commit_products();
    wait_products(blocks_);
  }

  // Only before the first chunk.
  FLA_DEVICE void load(const StoredState& stored) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float4 vector = stored.vectors[i][thread_index() % kWarpgroupSize];
      float* x = blocks_[i / 2].x + i % 2 * 4;
      x[0] = vector.x;
      x[1] = vector.y;
      x[2] = vector.z;
      x[3] = vector.w;
    }
  }

  FLA_DEVICE void store(StoredState& stored) {
    convert(no_scaling());
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float* x = blocks_[i / 2].x + i % 2 * 4;
      stored.vectors[i][thread_index() % kWarpgroupSize] = {x[0], x[1], x[2], x[3]};
    }
  }

  // With fp16 this and a barrier come before each copy. The floor keeps the copy's factors finite.
  FLA_DEVICE void post_maxima(Maxima& maxima) const {
    float largest[kDegrees] = {0x1p-100F, 0x1p-100F, 0x1p-100F};
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; i += 4) {
        const float* x = blocks_[slot].x + i;
        float& most = largest[degree_of(slot, i * 2)];
        most = fmaxf(most, fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))));
      }
    }
#pragma unroll
    for (int degree = 0; degree < kDegrees; ++degree) maxima.post(Part(degree), largest[degree]);
  }

  FLA_DEVICE void copy_to(StateCopy<T>& copy, float scale, const Maxima& maxima) const {
    ScaleFactors scale_factors = no_scaling();
    if constexpr (kNeedsScaling<T>) {
      const float weights[kDegrees] = {feature_weight(3, 8, scale), fabsf(scale), scale * scale};
#pragma unroll
      for (int degree = 0; degree < kDegrees; ++degree)
        scale_factors.of[degree] = scale_factor_for(
            maxima.read(Part(degree)) * (scale_factor(Part(degree)) * weights[degree]), kLeastScaleFactor);
      if (thread_index() % kWarpgroupSize == 0) copy.scale_factors = scale_factors;
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      Accumulator block = blocks_[slot];
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) {
        const Part degree = degree_of(slot, i * 2);
        block.x[i] *=
            feature_weight(slot, i * 2, scale) * scale_factor(degree) * inverse(scale_factors.of[degree]);
      }
      store_pieces<true>(copy.values, 16 * slot, first_row(), split<1, T>(block));
    }
    Accumulator sums = blocks_[kSlots];
    scale_rows(sums, {scale_factor(kMoments), scale_factor(kMoments)});
    if (kMomentRows + first_row() == (kReverse ? kRowsCY : 0)) store_block(copy.moments.second, 0, 0, sums);
    if (is_constant(first_row() / 16, lane_row(1)) && lane_index() < 4) {
      as_vector<float2>(copy.moments.first + Accumulator::column(2)) = {sums.x[2], sums.x[3]};
      as_vector<float2>(copy.moments.first + Accumulator::column(6)) = {sums.x[6], sums.x[7]};
    }
  }

 private:
  static constexpr int kBlocks = StoredState::kBlocks;
  static constexpr int kMomentRows = kReverse ? kFeatureRows - kTileWidth : 0;

  FLA_DEVICE float scale_factor(Part part) const {
    return is_scaled<T, kReverse>(part) ? scale_factors_.of[part] : 1.0F;
  }

  FLA_DEVICE void convert(const ScaleFactors& scale_factors) {
    bool changed = false;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      changed = changed ||
                (is_scaled<T, kReverse>(Part(part)) && scale_factors.of[part] != scale_factors_.of[part]);
    if (kNeedsScaling<T> && ballot(changed) != 0) {
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
#pragma unroll
        for (int i = 0; i < Accumulator::kSize; ++i) {
          const Part part = n < kSlots ? degree_of(n, i * 2) : kMoments;
          if (is_scaled<T, kReverse>(part))
            blocks_[n].x[i] *= scale_factors_.of[part] * inverse(scale_factors.of[part]);
        }
      }
      scale_factors_ = scale_factors;
    }
  }

#ifdef FLA_WGMMA
  // clang-format off
#define FLA_ISSUE_STATE(type)                                                                               \
  asm volatile(                                                                                             \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %82, 0;\n"                                                      \
      "wgmma.mma_async.sync.aligned.m64n160k16.f32." type "." type " {" FLA_SUMS_64 ", "                    \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "                    \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "                    \
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79}, "                   \
      "%80, %81, add, 1, 1, 1, 0;\n}"                                                                       \
      : FLA_BLOCKS_64("+f"), FLA_BLOCK("+f", 4), FLA_BLOCK("+f", 5), FLA_BLOCK("+f", 6), FLA_BLOCK("+f", 7), \
        FLA_BLOCK("+f", 8), FLA_BLOCK("+f", 9)                                                              \
      : "l"(descriptor_of(chunk.w[0], first, 0)), "l"(descriptor_of(phi, 0, first)),                        \
        "r"(int{add}));                                                                                     \
  asm volatile(                                                                                             \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %10, 0;\n"                                                      \
      "wgmma.mma_async.sync.aligned.m64n16k16.f32." type "." type " {" FLA_SUMS_16 "}, "                    \
      "%8, %9, add, 1, 1, 0, 0;\n}"                                                                         \
      : FLA_BLOCK("+f", kSlots)                                                                             \
      : "l"(descriptor_of(phi, kMomentRows, first)), "l"(descriptor_of(chunk.y[0], 0, first)), "r"(int{add}))
// clang-format on
#endif

  // Over the 16 tokens from `first` on.
  static FLA_DEVICE void start_products(Accumulator (&c)[kBlocks], const Others<1, 1, T>& chunk,
                                        const FeatureTile<T>& phi, int first, bool add) {
#ifdef FLA_WGMMA
    if constexpr (std::is_same_v<T, Bf16>) {
      FLA_ISSUE_STATE("bf16");
    } else {
      FLA_ISSUE_STATE("f16");
    }
#else
    const int lane = lane_index();
    OperandA<T> columns, factors;
    load_matrices<true>(columns.r, chunk.w[0].at(first + lane % 8 + lane / 16 * 8, first_row() + (lane & 8)));
    load_matrices(factors.r, phi.at(kMomentRows + first_row() + lane % 16, first + lane / 16 * 8));
    const auto block = [&](int n) -> Accumulator(&)[1] { return reinterpret_cast<Accumulator(&)[1]>(c[n]); };
#pragma unroll
    for (int n = 0; n < kSlots; ++n)
      warpgroup_mma<Over::kColumns>(block(n), columns, phi, 16 * n, first, add);
    warpgroup_mma<Over::kColumns>(block(kSlots), factors, chunk.y[0], 0, first, add);
#endif
  }

  Accumulator blocks_[kBlocks] = {};
  ScaleFactors scale_factors_ = no_scaling();
};

}  // namespace fla_verify::gpu::based_attention
