#include "gpu/triangular/solve.h"

#include <gmock/gmock.h>

#include "gpu/testing/device.h"
#include "gpu/triangular/kkt.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::HasSubstr;
using SolveTest = DeviceTest;
constexpr int64_t kTokens = 100;

// One key repeated with beta = 2 makes every entry of A 2. Its powers reach 1e29, and the inverse alternates.
std::vector<double> alternating_inverse(int64_t chunk_size) {
  std::vector<double> inverse;
  for (int64_t token = 0; token < kTokens; ++token) {
    for (int64_t j = 0; j < chunk_size; ++j) {
      const int64_t distance = token % chunk_size - j;
      inverse.push_back(distance < 0 ? 0 : distance == 0 ? 1 : distance % 2 == 0 ? 2 : -2);
    }
  }
  return inverse;
}

TEST_F(SolveTest, IsExactForARepeatedKeyWithBetaTwoInAGraph) {
  for (const int64_t chunk_size : {16, 32, 64}) {
    const DeviceTensor A(DType::kFp32, {1, kTokens, 1, chunk_size}, std::vector(kTokens * chunk_size, 2.0));
    const DeviceTensor k(DType::kBf16, {1, kTokens, 1, 4}, std::vector(kTokens * 4, 0.5));
    const DeviceTensor beta(DType::kFp32, {1, kTokens, 1}, std::vector(kTokens, 2.0));
    const DeviceTensor solved(DType::kFp32, {1, kTokens, 1, chunk_size}),
        fused(DType::kBf16, {1, kTokens, 1, chunk_size});
    capture([&](Stream stream) {
      solve_tril({.A = A.view(), .A_inv = solved.view()}, stream);
      scaled_dot_kkt({.k = k.view(), .beta = beta.view(), .A = fused.view(), .invert = true}, stream);
    })();
    EXPECT_EQ(solved.read(), alternating_inverse(chunk_size));
    EXPECT_EQ(fused.read(), alternating_inverse(chunk_size));
  }
}

TEST_F(SolveTest, NamesTheWrongArgument) {
  const DeviceTensor odd(DType::kFp32, {1, 8, 1, 24}), A(DType::kFp32, {1, 8, 1, 16}),
      beta(DType::kFp32, {1, 8, 1});
  using enum Error::Kind;
  EXPECT_THAT(error_of(kUnsupported, [&] { solve_tril({.A = odd.view(), .A_inv = odd.view()}, nullptr); }),
              HasSubstr("the chunk size, is 24"));
  EXPECT_THAT(error_of(kInvalid, [&] { solve_tril({.A = A.view(), .A_inv = odd.view()}, nullptr); }),
              HasSubstr("A_inv has shape [1, 8, 1, 24], but must be [B=1, T=8, H=1, C=16]"));
  EXPECT_THAT(error_of(kInvalid, [&] { solve_tril_backward({.A = A.view()}, {}, nullptr); }),
              HasSubstr("dA is absent"));
  const KktArgs gated{.k = odd.view(), .beta = beta.view(), .g = beta.view(), .A = A.view()};
  EXPECT_THAT(
      error_of(kInvalid,
               [&] { scaled_dot_kkt_backward(gated, {.dk = odd.view(), .dbeta = beta.view()}, nullptr); }),
      HasSubstr("dg is absent"));
}

}  // namespace
}  // namespace fla_verify::gpu::testing
