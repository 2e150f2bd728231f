// A state in one warpgroup's registers, transposed: a warp has 16 value columns as its rows, and a block for
// each slot of features.
//
// One more block holds the moments. It is the first 64 features times e y: the rows of slot 0, which is r y,
// give the second moment, and a row of the constant feature gives the first.
#pragma once

#include "gpu/based/sweep.cuh"
#include "gpu/device/panel_mma.cuh"

namespace fla_verify::gpu::taylor {

// A column for each token of a chunk: r phi(y), and below it in reverse e y.
using FeaturePanel = Panel<Bf16, kFeatures + kChannels>;

class RunningState {
 public:
  static constexpr int kBlocks = kSlots + 1;

  // Each thread's registers, parked in the workspace.
  struct Stored {
    float4 vectors[2 * kBlocks][kWarpgroupSize];
  };

  // Adds a chunk whose values are w; or with `restart`, begins with it.
  template <bool kReverse>
  FLA_DEVICE void add(const Panel<Bf16, kChunk>& w, const FeaturePanel& phi, bool restart) {
    begin_products(blocks_);
#pragma unroll
    for (int token = 0; token < kChunk; token += 16)
      start_products(blocks_, w, phi, kReverse ? kFeatures : 0, token, token > 0 || !restart);
    commit_products();
    wait_products(blocks_);
  }

  FLA_DEVICE void add(const Stored& stored) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float4 vector = stored.vectors[i][thread_index() % kWarpgroupSize];
      float* x = blocks_[i / 2].x + i % 2 * 4;
      x[0] += vector.x;
      x[1] += vector.y;
      x[2] += vector.z;
      x[3] += vector.w;
    }
  }

  FLA_DEVICE void store(Stored& stored) const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float* x = blocks_[i / 2].x + i % 2 * 4;
      stored.vectors[i][thread_index() % kWarpgroupSize] = {x[0], x[1], x[2], x[3]};
    }
  }

  // In the form that Results reads: a row for each feature, weighted and rounded.
  FLA_DEVICE void copy_to(Panel<Bf16, kFeatures> (&copy)[1], Moments& moments, float scale) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      Accumulator block = blocks_[slot];
#pragma unroll
      for (int i = 0; i < Accumulator::kSize; ++i) block.x[i] *= feature_weight(slot, i * 2, scale);
      store_pieces<true>(copy, 16 * slot, first_row(), split<1>(block));
    }
    const Accumulator& sums = blocks_[kSlots];
    if (first_row() == 0) store_block(moments.second, 0, 0, sums);
    if (is_constant(first_row() / 16, lane_row(1)) && lane_index() < 4) {
      as_vector<float2>(moments.first + Accumulator::column(2)) = {sums.x[2], sums.x[3]};
      as_vector<float2>(moments.first + Accumulator::column(6)) = {sums.x[6], sums.x[7]};
    }
  }

 private:
#ifdef FLA_WGMMA
  static FLA_DEVICE uint64_t descriptor(const FeaturePanel& phi, int row, int token) {
    return slice_descriptor<Over::kColumns>(
        reinterpret_cast<const Panel<Bf16, kPanelWidth>&>(*phi.at(row, 0)), token);
  }
#endif

  // Over the 16 tokens from `first` on. e y starts at `factor_row` of phi.
  static FLA_DEVICE void start_products(Accumulator (&c)[kBlocks], const Panel<Bf16, kChunk>& w,
                                        const FeaturePanel& phi, int factor_row, int first, bool add) {
#ifdef FLA_WGMMA
    // clang-format off
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %82, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n160k16.f32.bf16.bf16 {" FLA_SUMS_64 ", "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79}, "
      "%80, %81, add, 1, 1, 1, 0;\n}"
      : FLA_BLOCKS_64("+f"), FLA_BLOCK("+f", 4), FLA_BLOCK("+f", 5), FLA_BLOCK("+f", 6), FLA_BLOCK("+f", 7),
        FLA_BLOCK("+f", 8), FLA_BLOCK("+f", 9)
      : "l"(slice_descriptor<Over::kRows>(w, first)), "l"(descriptor(phi, 0, first)),
        "r"(int{add}));
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %10, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {" FLA_SUMS_16 "}, %8, %9, add, 1, 1, 0, 0;\n}"
      : FLA_BLOCK("+f", kSlots)
      : "l"(descriptor(phi, 0, first)), "l"(descriptor(phi, factor_row, first)), "r"(int{add}));
    // clang-format on
#else
    const int lane = lane_index();
    OperandA<Bf16> columns, features;
    load_matrices<true>(columns.r, w.at(first + lane % 8 + lane / 16 * 8, first_row() + (lane & 8)));
    load_matrices(features.r, phi.at(first_row() + lane % 16, first + lane / 16 * 8));
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      warpgroup_mma<Over::kColumns>(reinterpret_cast<Accumulator(&)[1]>(c[n]),
                                    n < kSlots ? columns : features, phi, n < kSlots ? 16 * n : factor_row,
                                    first, add);
    }
#endif
  }

  Accumulator blocks_[kBlocks] = {};
};

}  // namespace fla_verify::gpu::taylor
