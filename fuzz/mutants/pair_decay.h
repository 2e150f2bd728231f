#pragma once

#include <bit>
#include <cmath>
#include <functional>

#include "fuzz/controls/matrix.h"
#include "fuzz/mutants/faults.h"

namespace fla_verify::mutants {

using controls::Matrix;

// exp to about 2 ulp, in a form that vectorises: 2^n times a Taylor series. Like a GPU's, it overflows to
// infinity and has no denormals.
[[gnu::always_inline]] inline float fast_exp(float x) {
  constexpr float kRounder = 0x1.8p23F, kLargest = 88.37F, kSmallest = -87.3F;
  const float shifted = x * 1.442695041F + kRounder, n = shifted - kRounder;
  const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  const float high = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * high)));
  const float result = series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x > kLargest ? INFINITY : (x < kSmallest ? 0 : result);
}

// The weights D_ijc = exp(G_ic - G_jc) for j <= i of one chunk, written out. G has one column, or one for
// each channel.
class PairDecay {
 public:
  PairDecay(const Matrix& G, Fault fault) : weights_(G.rows * (G.rows + 1) / 2, G.columns) {
    constexpr float kClamp = 87;
    const Matrix up = map(G, [=](float g) { return fast_exp(std::max(g, -kClamp)); });
    const Matrix down = map(G, [=](float g) { return fast_exp(std::min(-g, kClamp)); });
    float* weight = weights_.data.data();
    for (int64_t i = 0; i < G.rows; ++i) {
      for (int64_t j = 0; j <= i; ++j, weight += G.columns) {
        const float *later = G[i], *earlier = G[j];
        if (fault == Fault::factored_decay_range) {
          std::transform(up[i], up[i + 1], down[j], weight, std::multiplies());
          continue;
        }
#pragma omp simd
        for (int64_t c = 0; c < G.columns; ++c) weight[c] = fast_exp(later[c] - earlier[c]);
        if (fault != Fault::sign_as_mask || j == i) continue;
        for (int64_t c = 0; c < G.columns; ++c) weight[c] = later[c] - earlier[c] < 0 ? weight[c] : 0;
      }
    }
  }

  // sum over c of a_ic b_jc D_ijc
  Matrix scores(const Matrix& a, const Matrix& b) const {
    Matrix out(a.rows, a.rows);
    for (int64_t i = 0; i < a.rows; ++i) {
      for (int64_t j = 0; j <= i; ++j) {
        const float *x = a[i], *y = b[j], *weights = at(i, j);
        float sum = 0;
        if (weights_.columns == 1) {
          sum = controls::dot(x, y, a.columns) * *weights;
        } else {
#pragma omp simd reduction(+ : sum)
          for (int64_t c = 0; c < a.columns; ++c) sum += x[c] * y[c] * weights[c];
        }
        out[i][j] = sum;
      }
    }
    return out;
  }

  // sum over j of p_ij b_jc D_ijc
  Matrix mix(const Matrix& p, const Matrix& b) const {
    Matrix out(b.rows, b.columns);
    for (int64_t i = 0; i < b.rows; ++i) {
      for (int64_t j = 0; j <= i; ++j) add_weighted(out[i], p[i][j], b[j], at(i, j), b.columns);
    }
    return out;
  }

  // sum over i of p_ij a_ic D_ijc
  Matrix mix_back(const Matrix& p, const Matrix& a) const {
    Matrix out(a.rows, a.columns);
    for (int64_t i = 0; i < a.rows; ++i) {
      for (int64_t j = 0; j <= i; ++j) add_weighted(out[j], p[i][j], a[i], at(i, j), a.columns);
    }
    return out;
  }

 private:
  const float* at(int64_t i, int64_t j) const { return weights_[i * (i + 1) / 2 + j]; }

  void add_weighted(float* to, float factor, const float* from, const float* weights, int64_t count) const {
    if (weights_.columns == 1) {
      controls::add_scaled(to, factor * *weights, from, count);
      return;
    }
#pragma omp simd
    for (int64_t c = 0; c < count; ++c) to[c] += factor * from[c] * weights[c];
  }

  Matrix weights_;
};

}  // namespace fla_verify::mutants
