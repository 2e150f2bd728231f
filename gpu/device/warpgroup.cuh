// Matrix products by a warpgroup, four warps that each own 16 of 64 rows:  C[64, N] += A[64, 16] B[16, N].
//
// A and C are in registers, in the layouts of mma.cuh, and B is in a tile of shared memory. On sm_90a this
// is the asynchronous `wgmma`. Elsewhere, and in the emulation, each warp loads B and uses `mma.sync`.
//
//   write the tile;  publish_tiles();  a barrier;
//   begin_products(c);  warpgroup_mma(c, ...) one or more times;  commit_products();
//   other work that leaves a and c alone;  wait_products(c);
#pragma once

#include "gpu/device/swizzled_tile.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define FLA_WGMMA
#endif

namespace fla_verify::gpu {

// Makes a value provably the same in all lanes, so that the compiler keeps what follows from it in uniform
// registers.
FLA_DEVICE int uniform(int value) { return shuffle(value, 0); }

FLA_DEVICE int warpgroup_index() { return uniform(thread_index() / kWarpgroupSize); }

// The same tiles, at an address that seems to depend on a loop's counter and on the number of this use, which
// is under 5. Otherwise ptxas keeps their descriptors from one use to the next, and spills them.
template <int kUse = 0, class Tiles>
FLA_DEVICE Tiles& afresh(Tiles& tiles, int counter) {
  const unsigned zero = static_cast<unsigned>(counter) >> (30 - kUse);
  return *reinterpret_cast<Tiles*>(reinterpret_cast<char*>(&tiles) + zero * kTileAlignment);
}

// Moves registers between the warpgroups of a block. Each role calls one of these first.
template <int kRegisters>
FLA_DEVICE void shrink_registers() {
#ifdef FLA_WGMMA
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

template <int kRegisters>
FLA_DEVICE void grow_registers() {
#ifdef FLA_WGMMA
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

#ifdef FLA_WGMMA

// In multiples of 16 bytes: the address of (row, column), then twice the distance between groups of 8 rows;
// then the swizzle.
template <class T, int kRows>
FLA_DEVICE uint64_t descriptor_of(const SwizzledTile<T, kRows>& tile, int row, int column) {
  const uint32_t address = (shared_address(tile.elements) >> 4 & 0x3fff) + (row * kTileWidth + column) / 8;
  return (address + (64U << 16)) | uint64_t{64U | 1U << 30} << 32;
}

// The instruction's text depends on the type and the width, and its constraints on whether it adds.
#define FLA_BLOCK(use, n)                                                                         \
  use(c[n].x[0]), use(c[n].x[1]), use(c[n].x[2]), use(c[n].x[3]), use(c[n].x[4]), use(c[n].x[5]), \
      use(c[n].x[6]), use(c[n].x[7])
#define FLA_BLOCKS_16(use) FLA_BLOCK(use, 0)
#define FLA_BLOCKS_32(use) FLA_BLOCK(use, 0), FLA_BLOCK(use, 1)
#define FLA_BLOCKS_64(use) FLA_BLOCKS_32(use), FLA_BLOCK(use, 2), FLA_BLOCK(use, 3)
#define FLA_ISSUE(type, n, a_and_b, adds, use, transpose)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" FLA_SUMS_##n \
               "}, " a_and_b ", " adds ", 1, 1, " transpose ";"                                  \
               : FLA_BLOCKS_##n(use)                                                             \
               : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "l"(descriptor),            \
                 "n"(int{kOver == Over::kRows}))
#define FLA_ISSUE_TYPE(type, n, a_and_b, transpose)    \
  if (add) {                                           \
    FLA_ISSUE(type, n, a_and_b, "1", "+f", transpose); \
  } else {                                             \
    FLA_ISSUE(type, n, a_and_b, "0", "=f", transpose); \
  }
#define FLA_ISSUE_WIDTH(n, a_and_b, transpose)    \
  if constexpr (std::is_same_v<T, Bf16>) {        \
    FLA_ISSUE_TYPE("bf16", n, a_and_b, transpose) \
  } else {                                        \
    FLA_ISSUE_TYPE("f16", n, a_and_b, transpose)  \
  }
#define FLA_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FLA_SUMS_32 FLA_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FLA_SUMS_64 \
  FLA_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// kBlocks blocks of c = a B or c += a B, from B's descriptor.
template <Over kOver, int kBlocks, class T>
FLA_DEVICE void descriptor_mma(Accumulator* c, const OperandA<T>& a, uint64_t descriptor, bool add) {
  static_assert(kBlocks == 1 || kBlocks == 2 || kBlocks == 4);
  if constexpr (kBlocks == 1) {
    FLA_ISSUE_WIDTH(16, "{%8, %9, %10, %11}, %12", "%13")
  } else if constexpr (kBlocks == 2) {
    FLA_ISSUE_WIDTH(32, "{%16, %17, %18, %19}, %20", "%21")
  } else {
    FLA_ISSUE_WIDTH(64, "{%32, %33, %34, %35}, %36", "%37")
  }
}

// clang-format off
#define FLA_ISSUE_SHARED(type, n, operands, use)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" FLA_SUMS_##n "}, " \
               operands ";"                                                                            \
               : FLA_BLOCKS_##n(use)                                                                   \
               : "l"(a), "l"(b), "n"(int{kOverA == Over::kRows}), "n"(int{kOverB == Over::kRows}))
#define FLA_ISSUE_TILES(type, adds, use)                                      \
  do {                                                                         \
    if constexpr (kBlocks == 2) {                                              \
      FLA_ISSUE_SHARED(type, 32, "%16, %17, " adds ", 1, 1, %18, %19", use);   \
    } else {                                                                   \
      FLA_ISSUE_SHARED(type, 64, "%32, %33, " adds ", 1, 1, %34, %35", use);   \
    }                                                                          \
  } while (false)
// clang-format on

// kBlocks blocks of c = a b or c += a b, from the factors' descriptors.
template <class T, Over kOverA, Over kOverB, int kBlocks>
FLA_DEVICE void descriptor_mma(Accumulator* c, uint64_t a, uint64_t b, bool add) {
  static_assert(kBlocks == 2 || kBlocks == kTileBlocks);
  if constexpr (std::is_same_v<T, Bf16>) {
    if (add) FLA_ISSUE_TILES("bf16", "1", "+f");
    if (!add) FLA_ISSUE_TILES("bf16", "0", "=f");
  } else {
    if (add) FLA_ISSUE_TILES("f16", "1", "+f");
    if (!add) FLA_ISSUE_TILES("f16", "0", "=f");
  }
}

#endif

// c = a B, or c += a B, where B's corner is (row, column) of the tile. Both are multiples of 16.
template <Over kOver, int kBlocks, class T, int kRows>
FLA_DEVICE void warpgroup_mma(Accumulator (&c)[kBlocks], const OperandA<T>& a,
                              const SwizzledTile<T, kRows>& b, int row, int column, bool add) {
  static_assert(kBlocks == 1 || kBlocks == 2 || kBlocks == 4);
#ifdef FLA_WGMMA
  descriptor_mma<kOver, kBlocks>(c, a, descriptor_of(b, row, column), add);
#else
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    if (!add) c[n] = {};
    mma(c[n], a,
        load_tile_block<kOver>(b, row + (kOver == Over::kRows ? 0 : 16 * n),
                               column + (kOver == Over::kRows ? 16 * n : 0)));
  }
#endif
}

// Keeps the compiler from moving a use of these registers across this point.
FLA_DEVICE void pin([[maybe_unused]] Accumulator& c) {
#ifdef FLA_WGMMA
#pragma unroll
  for (int i = 0; i < Accumulator::kSize; ++i) asm volatile("" : "+f"(c.x[i])::"memory");
#endif
}

template <class T>
FLA_DEVICE void pin([[maybe_unused]] OperandA<T>& a) {
#ifdef FLA_WGMMA
#pragma unroll
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(a.r[i])::"memory");
#endif
}

template <class Registers, int kCount>
FLA_DEVICE void pin(Registers (&array)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(array[i]);
}

// Makes the writes to shared memory that this thread has made or synchronized with visible to the tensor
// cores.
FLA_DEVICE void publish_tiles() {
#ifdef FLA_WGMMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Hands operands and accumulators that ordinary instructions wrote to the products that follow.
template <class... Registers>
FLA_DEVICE void begin_products(Registers&... registers) {
  (pin(registers), ...);
#ifdef FLA_WGMMA
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

FLA_DEVICE void commit_products() {
#ifdef FLA_WGMMA
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}

// Waits for all but the latest kPending committed groups, whose results are in these accumulators.
template <int kPending = 0, class... Registers>
FLA_DEVICE void wait_products(Registers&... registers) {
#ifdef FLA_WGMMA
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#endif
  (pin(registers), ...);
}

}  // namespace fla_verify::gpu
