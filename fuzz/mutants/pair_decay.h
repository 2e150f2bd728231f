#pragma once

#include "fuzz/controls/matrix.h"
#include "fuzz/mutants/faults.h"

namespace fla_verify::mutants {

using controls::Matrix;

// The weights D_ijc = exp(G_ic - G_jc) for j <= i of one chunk, written out. G has one column, or one for
// each channel.
class PairDecay {
 public:
  PairDecay(const Matrix& G, Fault fault);

  Matrix scores(const Matrix& a, const Matrix& b) const;    // sum over c of a_ic b_jc D_ijc
  Matrix mix(const Matrix& p, const Matrix& b) const;       // sum over j of p_ij b_jc D_ijc
  Matrix mix_back(const Matrix& p, const Matrix& a) const;  // sum over i of p_ij a_ic D_ijc

 private:
  const float* at(int64_t i, int64_t j) const { return weights_[i * (i + 1) / 2 + j]; }
  void add_weighted(float* to, float factor, const float* from, const float* weights, int64_t count) const;

  Matrix weights_;
};

}  // namespace fla_verify::mutants
