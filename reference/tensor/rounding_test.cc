#include "reference/tensor/rounding.h"

#include <gtest/gtest.h>

#include <cmath>
#include <set>
#include <vector>

namespace fla_verify {
namespace {

using Kind = Rounding::Kind;

template <class Real>
std::vector<Real> rounded(const Rounding& rounding, NoiseKey key, std::vector<Real> values) {
  apply_rounding<Real>(rounding, key, values, values.data());
  return values;
}

// Both signs, from below fp16's subnormals to near its top, with ties among them.
template <class Real>
std::vector<Real> samples() {
  std::vector<Real> values;
  for (int exponent = -28; exponent < 15; ++exponent) {
    for (int step = 0; step < 4096; step += 2)
      values.push_back(std::ldexp(step % 3 == 0 ? -4096 - step : 4096 + step, exponent - 12));
  }
  return values;
}

template <class Real>
void expect_true_rounding(Precision precision) {
  const std::vector<Real> values = samples<Real>(), got = rounded({Kind::nearest, precision}, {}, values);
  for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(got[i], round_to(precision, values[i])) << values[i];
}

TEST(Noise, NearestIsTheFormatsOwnRounding) {
  for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::tf32}) {
    expect_true_rounding<float>(precision);
    expect_true_rounding<double>(precision);
  }
}

TEST(Noise, NeverOverflows) {
  for (const Kind kind : {Kind::nearest, Kind::keyed, Kind::independent}) {
    EXPECT_NEAR(rounded<float>({kind, Precision::fp16}, {}, {1e6F})[0], 1e6, 1e3);
  }
}

TEST(Noise, RandomKindsKeepZerosAndStayWithinTheUnitRoundoff) {
  for (const Kind kind : {Kind::keyed, Kind::independent}) {
    const Rounding rounding{kind, Precision::bf16};
    const std::vector<double> values = samples<double>(), got = rounded(rounding, {3, 4}, values);
    double worst = 0;
    for (size_t i = 0; i < values.size(); ++i) worst = std::max(worst, std::abs(got[i] / values[i] - 1));
    EXPECT_LE(worst, 0x1p-8);
    EXPECT_GT(worst, 0x1p-9);
    EXPECT_EQ(rounded<double>(rounding, {}, {0})[0], 0);
  }
}

TEST(Noise, OnlyKeyedNoiseGivesEqualValuesEqualErrors) {
  const auto distinct = [](Kind kind, NoiseKey other) {
    const std::vector<float> equal(50, 0.3F);
    std::set<float> seen;
    for (const NoiseKey key : {NoiseKey{}, other}) {
      for (const float x : rounded({kind, Precision::bf16}, key, equal)) seen.insert(x);
    }
    return seen.size();
  };
  EXPECT_EQ(distinct(Kind::keyed, {.stream = 1}), 1);
  EXPECT_EQ(distinct(Kind::keyed, {.site = 1}), 2);
  EXPECT_GT(distinct(Kind::independent, {.stream = 1}), 90);
}

}  // namespace
}  // namespace fla_verify
