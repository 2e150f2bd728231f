#include "gpu/path/stage.h"

#include <gmock/gmock.h>

#include <cmath>

#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::HasSubstr;
using PathStageTest = DeviceTest;
constexpr int64_t kTokens = 200;

// One head of one channel, with w = 0 and v = 1.
struct Problem {
  DType dtype;
  double query, key, weight;
  DeviceTensor q = rows(DType::kFp32, query), k = rows(dtype, key), v = rows(dtype, 1), w = rows(dtype, 0),
               o = rows(DType::kFp32, weight);
  DeviceTensor L = scalars(weight), M = scalars(0);
  DeviceTensor o_new{dtype, {1, kTokens, 1, 1}}, L_new{DType::kFp32, {1, kTokens, 1}};
  PathStageArgs args{.q = q.view(),
                     .k = k.view(),
                     .v = v.view(),
                     .w1 = w.view(),
                     .w2 = w.view(),
                     .o = o.view(),
                     .L = L.view(),
                     .M = M.view(),
                     .o_new = o_new.view(),
                     .L_new = L_new.view()};

  static DeviceTensor rows(DType type, double value) {
    return {type, {1, kTokens, 1, 1}, std::vector(kTokens, value)};
  }
  static DeviceTensor scalars(double value) {
    return {DType::kFp32, {1, kTokens, 1}, std::vector(kTokens, value)};
  }
};

// Every logit is far below M, and L is as small as their weights.
TEST_F(PathStageTest, CountsEachEarlierBlockOnceInAGraph) {
  for (const DType dtype : {DType::kBf16, DType::kFp32}) {
    for (const int block_size : {32, 64}) {
      Problem p{dtype, 0x1p20, -40 * 0x1p-20, 0x1p-58};
      p.args.block_size = block_size;
      capture([&](Stream stream) { path_fwd_stage(p.args, stream); })();
      const std::vector<double> o = p.o_new.read(), L = p.L_new.read();
      for (int i = 0; i < kTokens; ++i) {
        ASSERT_NEAR(L[i], std::log2(p.weight + (i - i % block_size) * std::exp(-40.0)), 1e-4) << i;
        ASSERT_NEAR(o[i], 1, 0x1p-7) << i;
      }
    }
  }
}

// Keys are visited latest first. Steps of 1 go by under the old maximum for a while, and steps of 100
// overflow it.
TEST_F(PathStageTest, FollowsAMaximumThatKeepsRising) {
  for (const double step : {1, 100}) {
    Problem p{DType::kFp16, 1, 0, 1};
    p.args.block_size = 32;
    std::vector<double> keys(kTokens);
    for (int i = 0; i < kTokens; ++i) keys[i] = step * (5 - std::floor(i / 32.0));
    p.k.write(keys);
    path_fwd_stage(p.args, nullptr);
    const std::vector<double> o = p.o_new.read(), L = p.L_new.read();
    for (int i = 0; i < kTokens; ++i) {
      double total = p.weight;
      for (int j = 0; j < i - i % 32; ++j) total += std::exp(keys[j]);
      ASSERT_NEAR(L[i], std::log2(total), 1e-3) << i;
      ASSERT_NEAR(o[i], 1, 0x1p-9) << i;
    }
  }
}

TEST_F(PathStageTest, StaysInsideItsTensorsUnderBrokenOffsets) {
  Problem p{DType::kBf16, 1, 1, 1};
  const DeviceTensor offsets(DType::kInt64, {5}, {-7, 190, 3, 9000, 20});
  p.args.cu_seqlens = offsets.view();
  path_fwd_stage(p.args, nullptr);
  EXPECT_TRUE(p.o_new.guards_intact());
  EXPECT_TRUE(p.L_new.guards_intact());
}

TEST_F(PathStageTest, NamesTheWrongArgument) {
  const Problem p{DType::kBf16, 1, 1, 1};
  const auto complaint = [&](Error::Kind kind, const std::function<void(PathStageArgs&)>& spoil) {
    PathStageArgs args = p.args;
    spoil(args);
    return error_of(kind, [&] { path_fwd_stage(args, nullptr); });
  };
  using enum Error::Kind;
  EXPECT_THAT(complaint(kUnsupported, [](auto& a) { a.block_size = 48; }), HasSubstr("block_size is 48"));
  EXPECT_THAT(complaint(kUnsupported, [](auto& a) { a.L.dtype = DType::kBf16; }),
              HasSubstr("L is bf16, but must be fp32"));
  EXPECT_THAT(complaint(kUnsupported, [](auto& a) { a.v.shape[3] = a.o.shape[3] = a.o_new.shape[3] = 129; }),
              HasSubstr("V=129 is above 128"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.w2.shape[1] = 64; }),
              HasSubstr("w2 has shape [1, 64, 1, 1]"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.M = {}; }), HasSubstr("M is absent"));
}

}  // namespace
}  // namespace fla_verify::gpu::testing
