// The same expectations hold on the GPU and in the emulation, which is what ties the one to the other.
#include "gpu/device/mma.cuh"

#include <gmock/gmock.h>

#include <cmath>

#include "gpu/core/runtime.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::ElementsAre;
using MmaTest = DeviceTest;
constexpr int kSide = 16, kCells = kSide * kSide;

struct Params {
  GlobalTensor a, b, c;
};

template <class T>
struct Tiles {
  Tile<T, kSide, kSide> a, b, c;
  Tile<float, kSide, kSide, 8> wide;
};

template <class T>
FLA_DEVICE Tiles<T>& load_operands(const Params& p) {
  auto& tiles = shared_memory<Tiles<T>>();
  load_tile<kWarpSize>(tiles.a, p.a.state(0, 0));
  load_tile<kWarpSize>(tiles.b, p.b.state(0, 0));
  commit_copies();
  wait_copies();
  sync_warp();
  return tiles;
}

// Block n computes A B^T, A B, A^T B^T or A^T B, and each stores it in another way.
template <class T>
__global__ void product_kernel(const Params p) {
  Tiles<T>& tiles = load_operands<T>(p);
  const int n = block_index();
  Accumulator c{};
  if (n == 0) mma(c, load_a(tiles.a, 0, 0), load_b(tiles.b, 0, 0));
  if (n == 1) mma(c, load_a(tiles.a, 0, 0), to_b(load_a_transposed(tiles.b, 0, 0)));
  if (n == 2) mma(c, load_a_transposed(tiles.a, 0, 0), to_b(load_a(tiles.b, 0, 0)));
  if (n == 3) mma(c, transposed(load_a(tiles.a, 0, 0)), to_b(load_a_transposed(tiles.b, 0, 0)));
  if (n == 0) store_block(tiles.wide, 0, 0, c);
  if (n == 1) store_block(tiles.c, 0, 0, c);
  if (n >= 2) store_block(tiles.c, 0, 0, to_a<T>(c));
  sync_warp();
  if (n == 0) store_tile<kWarpSize>(p.c.state(0, n), tiles.wide);
  if (n > 0) store_tile<kWarpSize>(p.c.state(0, n), tiles.c);
}

// A B^T on tf32 operands.
__global__ void tf32_kernel(const Params p) {
  const Tiles<float>& tiles = load_operands<float>(p);
  const int g = lane_index() / 4;
  Accumulator c{};
  for (int k = lane_index() % 4; k < kSide; k += 8) {
    const float a[] = {tiles.a(g, k), tiles.a(g + 8, k), tiles.a(g, k + 4), tiles.a(g + 8, k + 4)};
    mma_16x8x8_tf32(c.x, a, tiles.b(g, k), tiles.b(g, k + 4));
    mma_16x8x8_tf32(c.x + 4, a, tiles.b(g + 8, k), tiles.b(g + 8, k + 4));
  }
  for (int i = 0; i < Accumulator::kSize; ++i) p.c.state(0, 0).store(c.row(i), c.column(i), c.x[i]);
}

__global__ void rounding_kernel(const Params p) {
  const float x = p.a.state(0, 0).load(0, lane_index());
  const GlobalMatrix c = p.c.state(0, 0);
  c.store(0, lane_index(), unpack<Bf16>(pack<Bf16>(0, x)).y);
  c.store(1, lane_index(), to_float(from_float<Fp16>(x)));
  c.store(2, lane_index(), round_tf32(x));
}

__global__ void exchange_kernel(const Params p) {
  const auto lane = static_cast<float>(lane_index());
  const float results[] = {shuffle(lane, 5),
                           shuffle_xor(lane, 15),
                           warp_sum<4>(lane),
                           warp_prefix_sum(lane),
                           static_cast<float>(ballot(lane_index() < 3)),
                           static_cast<float>(sync_block_any(lane_index() == 9))};
  for (int i = 0; i < 6 && lane_index() == 6; ++i) p.c.state(0, 0).store(0, i, results[i]);
}

std::vector<double> products(const std::vector<double>& a, const std::vector<double>& b, int count) {
  std::vector<double> c(static_cast<size_t>(count) * kCells);
  for (int cell = 0; cell < count * kCells; ++cell) {
    const int n = cell / kCells, i = cell / kSide % kSide, j = cell % kSide;
    for (int k = 0; k < kSide; ++k) {
      c[cell] += a[n < 2 ? i * kSide + k : k * kSide + i] * b[n % 2 == 0 ? j * kSide + k : k * kSide + j];
    }
  }
  return c;
}

TEST_F(MmaTest, EveryLoadAndStoreGivesTheExactProduct) {
  const std::vector<double> a = small_values(kCells, 1), b = small_values(kCells, 2);
  const DeviceTensor left(DType::kBf16, {1, 1, kSide, kSide}, a),
      right(DType::kFp32, {1, 1, kSide, kSide}, b);
  for (const auto kernel : {product_kernel<Bf16>, product_kernel<Fp16>, tf32_kernel}) {
    const int count = kernel == tf32_kernel ? 1 : 4;
    const DeviceTensor c(DType::kBf16, {1, count, kSide, kSide});
    launch(kernel, {count, kWarpSize, sizeof(Tiles<float>)}, nullptr, {left.view(), right.view(), c.view()});
    EXPECT_EQ(c.read(), products(a, b, count));
  }
}

TEST_F(MmaTest, TilesReadZerosBeyondARaggedEdge) {
  std::vector<double> a = small_values(kCells, 3), b = small_values(kCells, 4);
  const DeviceTensor left(DType::kBf16, {1, 1, kSide, kSide}, a),
      right(DType::kBf16, {1, 1, kSide, kSide}, b);
  const DeviceTensor c(DType::kFp32, {1, 4, kSide, kSide});
  Output ragged = left.view();
  ragged.shape = {1, 1, 13, 11};
  for (int i = 0; i < kCells; ++i) a[i] *= i / kSide < 13 && i % kSide < 11 ? 1 : 0;
  launch(product_kernel<Bf16>, {4, kWarpSize, sizeof(Tiles<Bf16>)}, nullptr,
         {ragged, right.view(), c.view()});
  EXPECT_EQ(c.read(), products(a, b, 4));
}

TEST_F(MmaTest, RoundsToNearest) {
  const DeviceTensor x(DType::kFp32, {1, 1, 1, 4}, {1 + 0x1p-8, 1 + 0x3p-11, 0x3p-25, -65520});
  const DeviceTensor rounded(DType::kFp32, {1, 1, 3, 4});
  launch(rounding_kernel, {1, kWarpSize}, nullptr, {x.view(), {}, rounded.view()});
  EXPECT_THAT(rounded.read(),
              ElementsAre(1, 1, 0x3p-25, -65536,                       // bf16: ties to even
                          1 + 0x1p-8, 1 + 0x1p-9, 0x1p-23, -INFINITY,  // fp16: subnormals and overflow
                          1 + 0x1p-8, 1 + 0x1p-9, 0x3p-25, -65536));   // tf32
}

TEST_F(MmaTest, LanesExchangeValues) {
  const DeviceTensor results(DType::kFp32, {1, 1, 1, 6});
  launch(exchange_kernel, {1, kWarpSize}, nullptr, {{}, {}, results.view()});
  EXPECT_THAT(results.read(), ElementsAre(5, 9, 4 + 5 + 6 + 7, 21, 7, 1));
}

}  // namespace
}  // namespace fla_verify::gpu::testing
