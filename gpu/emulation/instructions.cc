// Conversions and warp-wide instructions, by the layouts that the PTX manual documents.
#include <cstring>
#include <limits>

#include "gpu/device/ptx.cuh"
#include "gpu/emulation/block.h"

namespace fla_verify::gpu {
namespace emulation {
namespace {

constexpr int kLanes = 32;
constexpr uint32_t kTf32Mask = 0xffffe000U;

template <class Operands>
Operands& of_lane(const LaneOperands& lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

uint32_t to_bf16(float x) {
  const uint32_t bits = __float_as_uint(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t to_fp16(float x) {
  if (std::isnan(x)) return 0x7fff;
  const uint32_t sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(std::fabs(x));
  if (std::fabs(x) >= 65520.0F) return sign | 0x7c00;
  // Subnormals are multiples of 2^-24, as are the floats from 0.5 to 1, so this sum does the rounding.
  if (std::fabs(x) < 0x1p-14F) return sign | (__float_as_uint(std::fabs(x) + 0.5F) - __float_as_uint(0.5F));
  return sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

float from_fp16(uint32_t half) {
  const uint32_t sign = (half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest << 13);
  if (rest < 0x400) return __uint_as_float(sign | __float_as_uint(static_cast<float>(rest) * 0x1p-24F));
  return __uint_as_float(sign | ((rest << 13) + (112U << 23)));
}

float flush(float x) { return std::fabs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x; }

struct Exchange {
  uint32_t value;
  int source;
  uint32_t result;
};

struct Matrices {
  uint16_t* row;
  uint16_t (*pairs)[2];
};

template <bool kStore, bool kTranspose>
void move_matrices(const LaneOperands& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int m = 0; m < 4; ++m) {
      for (int half = 0; half < 2; ++half) {
        const int g = lane / 4, column = lane % 4 * 2 + half;
        uint16_t& memory =
            of_lane<Matrices>(lanes, 8 * m + (kTranspose ? column : g)).row[kTranspose ? g : column];
        uint16_t& held = of_lane<Matrices>(lanes, lane).pairs[m][half];
        (kStore ? memory : held) = kStore ? held : memory;
      }
    }
  }
}

struct Product {
  float* d;
  const uint32_t* a;
  uint32_t b[2];
};

// A register holds two consecutive elements along k, or one in tf32.
template <Format kFormat>
void multiply(const LaneOperands& lanes) {
  constexpr int kPerRegister = kFormat == Format::kTf32 ? 1 : 2, kDepth = 8 * kPerRegister;
  const auto expand = [](uint32_t bits) {
    return kFormat == Format::kTf32 ? float2{__uint_as_float(bits & kTf32Mask), 0} : unpack(kFormat, bits);
  };
  float a[16][kDepth], b[kDepth][8], sums[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& operands = of_lane<Product>(lanes, lane);
    for (int i = 0; i < 4; ++i) {
      const float2 values = expand(operands.a[i]);
      std::memcpy(&a[lane / 4 + i % 2 * 8][(lane % 4 + i / 2 * 4) * kPerRegister], &values,
                  kPerRegister * sizeof(float));
    }
    for (int i = 0; i < 2; ++i) {
      const float2 values = expand(operands.b[i]);
      const int k = (lane % 4 + i * 4) * kPerRegister;
      b[k][lane / 4] = values.x;
      if constexpr (kPerRegister == 2) b[k + 1][lane / 4] = values.y;
    }
  }
  for (int k = 0; k < kDepth; ++k) {
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) sums[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      of_lane<Product>(lanes, lane).d[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace

uint32_t pack(Format format, float low, float high) {
  return format == Format::kBf16 ? to_bf16(low) | to_bf16(high) << 16 : to_fp16(low) | to_fp16(high) << 16;
}

float2 unpack(Format format, uint32_t pair) {
  if (format == Format::kBf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  return {from_fp16(pair & 0xffff), from_fp16(pair >> 16)};
}

uint32_t shuffle(uint32_t value, int source_lane) {
  Exchange mine{value, source_lane, 0};
  warp_collective(
      [](const LaneOperands& lanes) {
        for (int lane = 0; lane < kLanes; ++lane) {
          auto& exchange = of_lane<Exchange>(lanes, lane);
          exchange.result = of_lane<Exchange>(lanes, exchange.source).value;
        }
      },
      &mine);
  return mine.result;
}

void load_matrices(uint32_t* r, const void* row, bool transpose) {
  require_shared(row, 16);
  Matrices mine{static_cast<uint16_t*>(const_cast<void*>(row)), reinterpret_cast<uint16_t (*)[2]>(r)};
  warp_collective(transpose ? move_matrices<false, true> : move_matrices<false, false>, &mine);
}

void store_matrices(void* row, const uint32_t* r, bool transpose) {
  require_shared(row, 16);
  Matrices mine{static_cast<uint16_t*>(row), reinterpret_cast<uint16_t (*)[2]>(const_cast<uint32_t*>(r))};
  warp_collective(transpose ? move_matrices<true, true> : move_matrices<true, false>, &mine);
}

void mma(Format format, float* d, const void* a, uint32_t b0, uint32_t b1) {
  Product mine{d, static_cast<const uint32_t*>(a), {b0, b1}};
  warp_collective(format == Format::kBf16   ? multiply<Format::kBf16>
                  : format == Format::kFp16 ? multiply<Format::kFp16>
                                            : multiply<Format::kTf32>,
                  &mine);
}

}  // namespace emulation

void sync_warp() {
  emulation::warp_collective([](const emulation::LaneOperands&) {}, nullptr);
}

uint32_t ballot(bool predicate) {
  uint32_t mine = predicate ? 1U << emulation::lane() : 0;
  emulation::warp_collective(
      [](const emulation::LaneOperands& lanes) {
        uint32_t all = 0;
        for (void* bits : lanes) all |= *static_cast<uint32_t*>(bits);
        for (void* bits : lanes) *static_cast<uint32_t*>(bits) = all;
      },
      &mine);
  return mine;
}

uint32_t transpose_matrix(uint32_t r) {
  const int g = emulation::lane() / 4, t = emulation::lane() % 4;
  const auto element = [&](int row) { return shuffle(r, 4 * row + g / 2) >> (g % 2 * 16) & 0xffff; };
  const uint32_t low = element(2 * t);
  return low | element(2 * t + 1) << 16;
}

float round_tf32(float x) {
  const uint32_t bits = __float_as_uint(x);
  return std::isfinite(x) ? __uint_as_float((bits + 0xfff + (bits >> 13 & 1)) & emulation::kTf32Mask) : x;
}

float fast_exp2(float x) { return emulation::flush(std::exp2(x)); }
float fast_log2(float x) { return std::log2(emulation::flush(x)); }
float fast_reciprocal(float x) { return emulation::flush(1.0F / emulation::flush(x)); }

}  // namespace fla_verify::gpu
