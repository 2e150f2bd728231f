// fp16 at the ends of its range, where the fuzzer's values do not reach, against the fp32 kernels.
#include <cmath>

#include "gpu/based/based.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

constexpr int64_t kWidth = 16, kChunk = 64;

// Powers of two for a tensor's rows: of even and odd tokens, and what each later chunk adds. The first
// channel has `tilt` more, and the second that much less.
struct Sizes {
  int even, odd = even, growth = 0, tilt = 0;

  int of(int64_t token, int64_t channel) const {
    const int row = (token % 2 == 0 ? even : odd) + growth * static_cast<int>(token / kChunk);
    return row + (channel == 0 ? tilt : channel == 1 ? -tilt : 0);
  }
};

struct Range {
  const char* name;
  Sizes q, k, v, d_o;
  bool use_norm = true;
  int64_t tokens = 3 * kChunk;
};

void PrintTo(const Range& range, std::ostream* out) { *out << range.name; }

// o, dq, dk and dv.
std::vector<std::vector<double>> results_of(const Range& range, DType dtype) {
  const auto empty = [&] { return DeviceTensor(dtype, {1, range.tokens, 1, kWidth}); };
  const auto filled = [&](const Sizes& sizes, unsigned seed) {
    std::vector<double> values = small_values(range.tokens * kWidth, seed);
    const std::vector<double> digits = small_values(values.size(), seed + 10, 0x1p-7);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int size = sizes.of(i / kWidth, i % kWidth);
      values[i] = std::ldexp(values[i] + (size >= -17 ? digits[i] : 0), size);
    }
    return DeviceTensor(dtype, {1, range.tokens, 1, kWidth}, values);
  };
  const DeviceTensor q = filled(range.q, 1), k = filled(range.k, 2), v = filled(range.v, 3);
  const DeviceTensor d_o = filled(range.d_o, 4), z(DType::kFp32, {1, range.tokens, 1});
  const DeviceTensor o = empty(), dq = empty(), dk = empty(), dv = empty();
  const BasedArgs args{
      .q = q.view(), .k = k.view(), .v = v.view(), .o = o.view(), .z = z.view(), .use_norm = range.use_norm};
  const DeviceTensor scratch(DType::kFp32, {static_cast<int64_t>(backward_workspace_bytes(args) / 4)});
  based(args, scratch.workspace(), nullptr);
  based_backward(args, {.d_o = d_o.view(), .dq = dq.view(), .dk = dk.view(), .dv = dv.view()}, {},
                 scratch.workspace(), nullptr);
  return {o.read(), dq.read(), dk.read(), dv.read()};
}

class BasedRangeTest : public DeviceTest, public ::testing::WithParamInterface<Range> {};

// A chunk's even tokens and its odd ones are judged apart. Results that fp16 cannot hold are left out.
TEST_P(BasedRangeTest, Fp16KeepsItsDigits) {
  const Range& range = GetParam();
  const auto ours = results_of(range, DType::kFp16), exact = results_of(range, DType::kFp32);
  int64_t judged = 0;
  for (size_t tensor = 0; tensor < ours.size(); ++tensor) {
    for (int64_t part = 0; part < 2 * range.tokens / kChunk; ++part) {
      double error = 0, size = 0, largest = 0;
      for (int64_t i = 0; i < kChunk / 2 * kWidth; ++i) {
        const int64_t at = (part / 2 * kChunk + i / kWidth * 2 + part % 2) * kWidth + i % kWidth;
        error = std::hypot(error, ours[tensor][at] - exact[tensor][at]);
        size = std::hypot(size, exact[tensor][at]);
        largest = std::max(largest, std::abs(exact[tensor][at]));
      }
      if (largest > 60000) continue;
      judged += largest > 0x1p-12 ? 1 : 0;
      EXPECT_LE(error, 0x1p-9 * size + 0x1p-20) << "result " << tensor << ", part " << part;
    }
  }
  EXPECT_GE(judged, 4 * range.tokens / kChunk) << "most results are outside fp16's range";
}

INSTANTIATE_TEST_SUITE_P(
    Ends, BasedRangeTest,
    ::testing::Values(Range{"AllHuge", {13}, {13}, {12}, {10}},
                      Range{"HugeQueriesTinyKeys", {13}, {-15}, {0}, {0}},
                      Range{"HugeQueriesTinyKeysAndCotangents", {13}, {-15}, {0}, {-12}},
                      Range{"TinyQueriesHugeKeys", {-15}, {13}, {0}, {0}},
                      Range{"SubnormalKeys", {10}, {-24}, {8}, {0}},
                      Range{"SubnormalQueries", {-24}, {10}, {0}, {8}},
                      Range{"SubnormalValues", {4}, {4}, {-24}, {-10}, false},
                      Range{"SubnormalCotangents", {4}, {4}, {-10}, {-24}, false},
                      Range{"MixedQueries", {13, -10}, {2}, {4}, {4}},
                      Range{"OpposedChannels", {0, 0, 0, 7}, {0, 0, 0, -7}, {0}, {0}},
                      Range{"OpposedChannelsWithinFusion", {0, 0, 0, 2}, {0, 0, 0, -2}, {0}, {0}},
                      Range{"WidelyOpposedChannels", {0, 0, 0, 12}, {0, 0, 0, -12}, {0}, {0}},
                      Range{"HugeQueriesWithoutCotangents", {13, -4}, {0}, {0}, {-99, 0}, false},
                      Range{"GrowingKeys", {0}, {-10, -10, 11}, {4}, {4}},
                      Range{"ShrinkingKeysAndCotangents", {0}, {12, 12, -11}, {4}, {10, 10, -8}},
                      Range{"AcrossSplits", {12, 6}, {-5, -5, 1}, {6}, {6}, true, 18 * kChunk}),
    ::testing::PrintToStringParamName());

}  // namespace
}  // namespace fla_verify::gpu::testing
