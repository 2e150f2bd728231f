// The two CPU forms of every operator. Both return each of Call::results() as fp64, with zeros for tokens
// that belong to no sequence, and give the same bits on any number of threads.
#pragma once

#include <cstdint>

#include "reference/core/call.h"

namespace fla_verify {

// The definition, token by token, in float64.
Tensors evaluate_oracle(const Call& call);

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
  int chunk = 64;
  int phase = 0;  // shifts the chunk grid: the first chunk has chunk - phase tokens
  uint64_t seed = 0;

  // A tf32 kernel with fp16 inputs also keeps intermediates in fp16, where they may underflow.
  bool fp16_inputs = false;

  bool has_fp16_range() const {
    return precision == Precision::fp16 || (precision == Precision::tf32 && fp16_inputs);
  }
};

// The algorithm that a GPU uses. The two random kinds also round each head's results, to the finer of
// their stored type and the precision. Rounding never overflows: `peak`, if given, receives the largest
// magnitude that was rounded, which tells whether a kernel's intermediate values would.
Tensors evaluate_chunked(const Call& call, const Rounding& rounding, double* peak = nullptr);

}  // namespace fla_verify
