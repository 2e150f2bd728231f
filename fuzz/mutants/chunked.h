// Oja's rule and the delta rules a chunk at a time in float, with the faults that live in that algorithm.
#pragma once

#include "fuzz/controls/head.h"
#include "fuzz/mutants/faults.h"

namespace fla_verify::mutants {

using controls::Matrix;

// What one head's scan knows of the call around it.
struct Surroundings {
  Fault fault = Fault::none;
  bool gated = true;
  DLDataType dtype{};          // of the main inputs
  int64_t origin = 0;          // the sequence's first token in its batch entry
  Matrix* gate_sum = nullptr;  // as this head's previous sequence left it
  float* workspace = nullptr;  // kChunk x kChunk
};

controls::Scanner chunked_scanner(const Surroundings& surroundings);

// (I + L)^-1 = (I - L)(I + L^2)(I + L^4)..., for a square L that is strictly lower triangular.
Matrix inverse_by_squaring(const Matrix& L);

}  // namespace fla_verify::mutants
