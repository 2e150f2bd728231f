// The rounding policies of the chunked form.
#pragma once

#include <cstdint>
#include <span>

#include "reference/tensor/chunk.h"
#include "reference/tensor/dtype.h"

namespace fla_verify {

// What the chunked form does wherever a tensor-core kernel rounds.
struct Rounding {
  enum class Kind {
    none,         // float64 throughout: equals the oracle
    nearest,      // real rounding: the `cpu` implementation
    keyed,        // rounding on a randomly stretched grid: equal values get equal errors
    independent,  // uniform noise of the same size
  };

  Kind kind = Kind::none;
  Precision precision = Precision::fp64;
  int chunk = kUsualChunk;
  int phase = 0;  // shifts the chunk grid: the first chunk has chunk - phase tokens
  uint64_t seed = 0;

  // A tf32 kernel with fp16 inputs also keeps intermediates in fp16, where they may underflow.
  bool fp16_inputs = false;

  bool has_fp16_range() const {
    return precision == Precision::fp16 || (precision == Precision::tf32 && fp16_inputs);
  }
};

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
