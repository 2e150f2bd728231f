// The rounding policies of the chunked form.
#pragma once

#include <cstdint>
#include <span>

#include "reference/core/evaluate.h"

namespace fla_verify {

// Which rounding this is. Keyed noise depends on the site alone, so that, as with real rounding, a value
// gets the same error in every chunk and head. Independent noise depends on both.
struct NoiseKey {
  uint64_t site = 0;    // the place in the algorithm
  uint64_t stream = 0;  // the sequence, head and chunk
};

// Writes `values`, as the policy rounds them, to `rounded`, which may be the same memory. With u the
// precision's unit roundoff:
//
//   nearest      round(x), with subnormals but without overflow
//   keyed        round(s x) / s for one random s in (0.5, 1]; tf32 truncates, as tensor cores do
//   independent  x + uniform(-u, u) |x|, and an absolute error below the normal range
//
// Real is float or double.
template <class Real>
void apply_rounding(const Rounding& rounding, NoiseKey key, std::span<const Real> values, Real* rounded);

// x (1 + uniform(-size, size)), whatever the kind of rounding.
template <class Real>
void apply_jitter(double size, uint64_t seed, NoiseKey key, std::span<const Real> values, Real* jittered);

inline bool is_random(const Rounding& rounding) {
  return rounding.kind == Rounding::Kind::keyed || rounding.kind == Rounding::Kind::independent;
}

// A well-mixed function of both numbers.
uint64_t mix_bits(uint64_t a, uint64_t b);

}  // namespace fla_verify
