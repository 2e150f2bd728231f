#include "reference/tensor/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

namespace fla_verify {
namespace {

// Uniform in [-1, 1), from a hash that vectorises.
template <class Real>
Real uniform(uint32_t counter) {
  uint32_t x = counter * 0x9E3779B1U;
  x = (x ^ (x >> 16)) * 0x7FEB352DU;
  x = (x ^ (x >> 15)) * 0x846CA68BU;
  return static_cast<Real>(static_cast<int32_t>(x)) * Real(0x1p-31);
}

uint32_t first_counter(uint64_t seed, NoiseKey key) { return mix_bits(mix_bits(seed, key.site), key.stream); }

// Normal numbers are rounded in their bit pattern. Smaller ones are rounded by adding and subtracting a
// number whose last place is the format's smallest step.
template <class Real>
void round_on_grid(const Format& format, Real stretch, bool truncate, std::span<const Real> values,
                   Real* rounded) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  const int dropped = std::max(std::numeric_limits<Real>::digits - 1 - format.mantissa_bits, 1);
  const Bits kept = ~Bits{0} << dropped, to_even = truncate ? 0 : 1, half = truncate ? 0 : ~kept / 2;
  const Real smallest_normal = format.smallest_normal, shrink = 1 / stretch;
  const Real shifter = std::ldexp(1.5 * format.smallest_normal, dropped);
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) {
    const Real x = values[i] * stretch;
    const Bits bits = std::bit_cast<Bits>(x);
    const Real normal = std::bit_cast<Real>((bits + half + ((bits >> dropped) & to_even)) & kept);
    rounded[i] = (std::abs(x) >= smallest_normal ? normal : (x + shifter) - shifter) * shrink;
  }
}

template <class Real>
void add_uniform(Real relative, Real absolute, uint32_t counter, std::span<const Real> values, Real* noisy) {
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) {
    const Real x = values[i], size = std::abs(x), scaled = size * relative;
    const Real error = scaled > absolute ? scaled : absolute;
    noisy[i] = x + (size < error ? size : error) * uniform<Real>(counter + static_cast<uint32_t>(i));
  }
}

}  // namespace

uint64_t mix_bits(uint64_t a, uint64_t b) {
  uint64_t x = (a + 1) * 0x9E3779B97F4A7C15ULL + b;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

template <class Real>
void apply_rounding(const Rounding& rounding, NoiseKey key, std::span<const Real> values, Real* rounded) {
  Format format = format_of(rounding.precision);
  if (rounding.has_fp16_range()) format.smallest_normal = format_of(Precision::fp16).smallest_normal;

  // Noise as fine as float's own last place would be rounded away, and leave small integers exact.
  if (rounding.precision == Precision::fp32 && is_random(rounding)) format.mantissa_bits -= 2;
  const bool truncate = rounding.precision == Precision::tf32;
  if (rounding.kind == Rounding::Kind::independent) {
    const double size = std::ldexp(truncate ? 1.0 : 0.5, -format.mantissa_bits);
    add_uniform<Real>(size, size * format.smallest_normal, first_counter(rounding.seed, key), values,
                      rounded);
  } else if (rounding.kind == Rounding::Kind::keyed) {
    const double fraction = static_cast<double>(mix_bits(rounding.seed, key.site) >> 11) * 0x1p-53;
    round_on_grid<Real>(format, std::exp2(-fraction), truncate, values, rounded);
  } else if (rounding.kind == Rounding::Kind::nearest && rounding.precision != Precision::fp64) {
    round_on_grid<Real>(format, 1, false, values, rounded);
  } else if (rounded != values.data()) {
    std::copy_n(values.data(), values.size(), rounded);
  }
}

template <class Real>
void apply_jitter(double size, uint64_t seed, NoiseKey key, std::span<const Real> values, Real* jittered) {
  add_uniform<Real>(size, 0, first_counter(seed, key), values, jittered);
}

template void apply_rounding(const Rounding&, NoiseKey, std::span<const float>, float*);
template void apply_rounding(const Rounding&, NoiseKey, std::span<const double>, double*);
template void apply_jitter(double, uint64_t, NoiseKey, std::span<const float>, float*);
template void apply_jitter(double, uint64_t, NoiseKey, std::span<const double>, double*);

}  // namespace fla_verify
