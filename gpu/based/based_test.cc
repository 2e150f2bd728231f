#include "gpu/based/based.h"

#include <gmock/gmock.h>

#include <numeric>

#include "gpu/core/runtime.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::HasSubstr;
using BasedTest = DeviceTest;
constexpr int64_t kKeySize = 16;

// One head with one value column, in small integers.
struct Problem {
  int64_t tokens;
  DType dtype;
  DeviceTensor q = filled(kKeySize, 1), k = filled(kKeySize, 2), v = filled(1, 3), d_o = filled(1, 4);
  DeviceTensor o = empty(1), dq = empty(kKeySize), dk = empty(kKeySize), dv = empty(1);
  DeviceTensor z{DType::kFp32, {1, tokens, 1}};
  BasedArgs args{.q = q.view(),
                 .k = k.view(),
                 .v = v.view(),
                 .o = o.view(),
                 .z = z.view(),
                 .scale = 1,
                 .use_norm = false};
  BasedGradients gradients{.d_o = d_o.view(), .dq = dq.view(), .dk = dk.view(), .dv = dv.view()};

  DeviceTensor empty(int64_t width) const { return {dtype, {1, tokens, 1, width}}; }
  DeviceTensor filled(int64_t width, unsigned seed) const {
    return {dtype, {1, tokens, 1, width}, small_values(tokens * width, seed)};
  }
  DeviceTensor scratch() const {
    return {DType::kFp32, {static_cast<int64_t>(backward_workspace_bytes(args) / 4)}};
  }
};

// 700 fp32 tokens are six segments, whose states three blocks sum.
TEST_F(BasedTest, IsExactOnIntegersAcrossSpansInAGraph) {
  const Problem p{700, DType::kFp32};
  const DeviceTensor scratch = p.scratch();
  capture([&](Stream stream) { based(p.args, scratch.workspace(), stream); })();

  const std::vector<double> q = p.q.read(), k = p.k.read(), v = p.v.read();
  std::vector<double> o(p.tokens), z(p.tokens);
  for (int64_t i = 0; i < p.tokens; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      const double s =
          std::inner_product(&q[i * kKeySize], &q[i * kKeySize] + kKeySize, &k[j * kKeySize], 0.0);
      z[i] += 1 + s + s * s / 2;
      o[i] += (1 + s + s * s / 2) * v[j];
    }
  }
  EXPECT_EQ(p.z.read(), z);
  EXPECT_EQ(p.o.read(), o);
  EXPECT_TRUE(scratch.guards_intact());
}

// Both are long enough for the forward to leave something: totals of splits, and states of segments.
TEST_F(BasedTest, GivesTheSameGradientsWithAndWithoutSavedStates) {
  for (const Problem& p : {Problem{2000, DType::kBf16}, Problem{300, DType::kFp32}}) {
    ASSERT_GT(workspace_bytes(p.args), 0U);
    const DeviceTensor saved = p.scratch(), scratch = p.scratch();
    based(p.args, saved.workspace(), nullptr);
    based_backward(p.args, p.gradients, saved.workspace(), scratch.workspace(), nullptr);
    const std::vector<double> dq = p.dq.read();
    capture([&](Stream stream) { based_backward(p.args, p.gradients, {}, scratch.workspace(), stream); })();
    EXPECT_EQ(p.dq.read(), dq);
  }
}

TEST_F(BasedTest, RunsInEveryTypeOnASmallGpu) {
  const SmallerGpu small({.shared_bytes = kLeastSharedBytes});
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    const Problem p{260, dtype};
    const DeviceTensor scratch = p.scratch();
    based(p.args, scratch.workspace(), nullptr);
    based_backward(p.args, p.gradients, {}, scratch.workspace(), nullptr);
    // The first query meets the first key alone.
    const std::vector<double> q = p.q.read(), k = p.k.read();
    const double s = std::inner_product(q.begin(), q.begin() + kKeySize, k.begin(), 0.0);
    EXPECT_EQ(p.z.read().front(), 1 + s + s * s / 2);
    EXPECT_TRUE(scratch.guards_intact());
  }
}

// With q = k = 0 and no norm, o and dv are running sums of v and do, from either end of a sequence.
void expect_running_sums(const std::vector<int64_t>& lengths, int64_t heads) {
  std::vector<double> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  const auto tokens = static_cast<int64_t>(offsets.back());
  // The sums stay below 256, where bf16 is exact.
  std::vector<double> values(tokens * heads), forward(values.size()), reverse(values.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = (i / heads + i % heads) % 13 == 0 ? 1 : 0;
  for (size_t n = 0; n < lengths.size(); ++n) {
    const auto begin = static_cast<int64_t>(offsets[n]) * heads, end = begin + lengths[n] * heads;
    for (int64_t i = begin; i < end; ++i)
      forward[i] = values[i] + (i >= begin + heads ? forward[i - heads] : 0);
    for (int64_t i = end - 1; i >= begin; --i)
      reverse[i] = values[i] + (i + heads < end ? reverse[i + heads] : 0);
  }

  const auto tensor = [&](const std::vector<double>& data) {
    return DeviceTensor(DType::kBf16, {1, tokens, heads, 1}, data);
  };
  const std::vector<double> zeros(values.size());
  const DeviceTensor cu_seqlens(DType::kInt32, {std::ssize(offsets)}, offsets), v = tensor(values);
  const DeviceTensor x = tensor(zeros), o = tensor(zeros), dq = tensor(zeros), dk = tensor(zeros),
                     dv = tensor(zeros);
  const BasedArgs args{.q = x.view(),
                       .k = x.view(),
                       .v = v.view(),
                       .cu_seqlens = cu_seqlens.view(),
                       .o = o.view(),
                       .use_norm = false};
  const DeviceTensor scratch(DType::kFp32, {static_cast<int64_t>(backward_workspace_bytes(args) / 4)});
  based(args, scratch.workspace(), nullptr);
  based_backward(args, {.d_o = v.view(), .dq = dq.view(), .dk = dk.view(), .dv = dv.view()}, {},
                 scratch.workspace(), nullptr);
  EXPECT_TRUE(o.read() == forward);
  EXPECT_TRUE(dv.read() == reverse);
  EXPECT_TRUE(scratch.guards_intact());
}

const std::vector<int64_t> kRagged = {70, 0, 1, 2500, 64, 3, 129, 0, 0, 1300, 5, 640};

TEST_F(BasedTest, CarriesTheStateAcrossSplits) {
  expect_running_sums(kRagged, 1);
  expect_running_sums({512, 512, 512, 512}, 1);
}

// Each head gets four splits, which are long enough to be halved.
TEST_F(BasedTest, CarriesTheStateAcrossPieces) {
  const SmallerGpu few({.multiprocessors = 4});
  expect_running_sums(kRagged, std::max(device_limits().multiprocessors / 4, 1));
}

TEST_F(BasedTest, StaysInsideItsTensorsUnderBrokenOffsets) {
  for (Problem p : {Problem{2000, DType::kBf16}, Problem{300, DType::kFp32}}) {
    const DeviceTensor offsets(DType::kInt32, {5}, {-7, static_cast<double>(p.tokens - 10), 3, 9000, 20});
    p.args.cu_seqlens = offsets.view();
    const DeviceTensor scratch = p.scratch();
    based(p.args, scratch.workspace(), nullptr);
    based_backward(p.args, p.gradients, {}, scratch.workspace(), nullptr);
    for (const DeviceTensor& tensor : {p.o, p.z, p.dq, p.dk, p.dv, scratch})
      EXPECT_TRUE(tensor.guards_intact());
  }
}

TEST_F(BasedTest, NamesTheWrongArgument) {
  const Problem p{300, DType::kBf16};
  const auto complaint = [&](Error::Kind kind,
                             const std::function<void(BasedArgs&, BasedGradients&)>& spoil) {
    BasedArgs args = p.args;
    BasedGradients gradients = p.gradients;
    spoil(args, gradients);
    return error_of(kind, [&] { based_backward(args, gradients, {}, {}, nullptr); });
  };
  using enum Error::Kind;
  EXPECT_THAT(complaint(kInvalid, [](auto& a, auto&) { a.k.shape[3] = 8; }),
              HasSubstr("k has shape [1, 300, 1, 8], but must be [B=1, T=300, H, K=16]"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a, auto&) { a.k.shape[2] = 2; }),
              HasSubstr("HQ=1 is not a positive multiple of H=2"));
  EXPECT_THAT(complaint(kUnsupported, [](auto& a, auto&) { a.q.shape[3] = a.k.shape[3] = 17; }),
              HasSubstr("K=17 is above 16"));
  EXPECT_THAT(complaint(kUnsupported, [](auto& a, auto&) { a.v.dtype = DType::kFp16; }),
              HasSubstr("v is fp16, but must be bf16"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a, auto&) { a.use_norm = true, a.z = {}; }),
              HasSubstr("z is absent"));
  EXPECT_THAT(complaint(kInvalid, [](auto&, auto& g) { g.dv = {}; }), HasSubstr("dv is absent"));
  EXPECT_THAT(complaint(kInvalid, [](auto&, auto&) {}), HasSubstr("workspace has 0 bytes"));
}

}  // namespace
}  // namespace fla_verify::gpu::testing
