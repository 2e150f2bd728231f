#include "reference/tensor/tensor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace fla_verify {
namespace {

using ::testing::ElementsAre;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

TEST(RoundTo, TiesGoToEven) {
  EXPECT_EQ(round_to(Precision::bf16, 1 + 0x1p-8), 1);
  EXPECT_EQ(round_to(Precision::bf16, 1 + 3 * 0x1p-8), 1 + 0x1p-6);
  EXPECT_EQ(round_to(Precision::fp16, -(1 + 0x1p-11 + 0x1p-40)), -(1 + 0x1p-10));
}

TEST(RoundTo, KeepsSubnormalsAndOverflows) {
  EXPECT_EQ(round_to(Precision::fp16, 0x1.1p-24), 0x1p-24);
  EXPECT_EQ(round_to(Precision::fp16, 0x1p-25), 0);
  EXPECT_EQ(round_to(Precision::fp16, 65519), 65504);
  EXPECT_EQ(round_to(Precision::fp16, 65520), kInfinity);
  EXPECT_EQ(round_to(Precision::bf16, -kInfinity), -kInfinity);
  EXPECT_TRUE(std::isnan(round_to(Precision::bf16, std::nan(""))));
}

TEST(RoundTo, AgreesWithTheHardwareForFp32) {
  for (int exponent = -150; exponent < 127; ++exponent) {
    const double x = std::ldexp(1.2345678912345, exponent);
    EXPECT_EQ(round_to(Precision::fp32, x), static_cast<float>(x)) << exponent;
  }
}

TEST(Tensor, RoundsOnceOnTheWayToSixteenBits) {
  Tensor tensor(DType::bf16, {1});
  tensor.set(0, 1 + 0x1p-8 + 0x1p-40);  // by way of float this would be a tie, and round down
  EXPECT_EQ(tensor.get(0), 1 + 0x1p-7);
}

TEST(Tensor, StoresWhatRoundToGives) {
  std::vector<double> values{0.0, -0.0, kInfinity, -kInfinity, 65519, 65520, 0x1.fefp127, 0x1.ffp127, 1e300};
  for (int exponent = -140; exponent < 20; ++exponent) {
    for (const double x : {1.0, -1.5, 1 + 0x1p-8, -1 - 0x3p-11, 1.2345678912345, -1.9999999})
      values.push_back(std::ldexp(x, exponent));
  }
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    const std::vector<double> stored = Tensor(dtype, {std::ssize(values)}, values).values();
    for (size_t i = 0; i < values.size(); ++i) {
      const double rounded = round_to(precision_of(dtype), values[i]);
      EXPECT_EQ(std::pair(stored[i], std::signbit(stored[i])), std::pair(rounded, std::signbit(rounded)));
    }
    EXPECT_TRUE(std::isnan(Tensor(dtype, {1}, std::vector{std::nan("")}).get(0)));
  }
}

TEST(Tensor, TakesAndJoinsAlongAnyAxis) {
  const Tensor tensor(DType::fp16, {2, 3}, std::vector<double>{0, 1, 2, 3, 4, 5});
  EXPECT_THAT(tensor.take(1, std::vector<int64_t>{2, 0}).values(), ElementsAre(2, 0, 5, 3));
  EXPECT_TRUE(concatenate(std::vector{tensor.slice(1, 0, 1), tensor.slice(1, 1, 3)}, 1).identical(tensor));
  EXPECT_THROW(tensor.slice(0, 1, 3), std::out_of_range);
}

TEST(Tensor, ClonesDoNotShareElements) {
  const Tensor tensor(DType::fp32, {1});
  Tensor clone = tensor.clone();
  clone.set(0, 1);
  EXPECT_EQ(tensor.get(0), 0);
  EXPECT_FALSE(clone.identical(tensor));
}

}  // namespace
}  // namespace fla_verify
