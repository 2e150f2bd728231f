// What the verifier's cases do not reach: the decode step after a prefill, passes, graphs and bad arguments.
#include "gpu/path_attn/path_attn.h"

#include <gmock/gmock.h>

#include <cmath>

#include "gpu/core/runtime.h"
#include "gpu/path_attn/decode.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu {
namespace {

using testing::DeviceTensor;
using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::Pointwise;

constexpr int64_t kGroup = 2, kKeySize = 16, kValueSize = 8;

template <class Pointer>
TensorView<Pointer> slice(TensorView<Pointer> view, int axis, int64_t first, int64_t count) {
  view.data = const_cast<char*>(static_cast<const char*>(view.data)) +
              first * view.strides[axis] * element_bytes(view.dtype);
  view.shape[axis] = count;
  return view;
}

DeviceTensor workspace_of(size_t bytes) { return {DType::kFp32, {static_cast<int64_t>(bytes / 4 + 1)}}; }

// Small values, each changed by `shape_value`.
template <class ShapeValue = std::identity>
DeviceTensor drawn(DType dtype, std::initializer_list<int64_t> shape, unsigned seed,
                   ShapeValue shape_value = {}) {
  size_t count = 1;
  for (const int64_t size : shape) count *= size;
  std::vector<double> values = testing::small_values(count, seed, 0.25);
  for (double& value : values) value = shape_value(value);
  return {dtype, shape, values};
}

struct Inputs {
  DType type;
  int64_t b, t, h;
  int64_t value_size = kValueSize;
  DeviceTensor q = drawn(type, {b, t, h * kGroup, kKeySize}, 1), k = drawn(type, {b, t, h, kKeySize}, 2);
  DeviceTensor v = drawn(type, {b, t, h, value_size}, 3),
               d_o = drawn(type, {b, t, h * kGroup, value_size}, 4);
  DeviceTensor w = drawn(DType::kFp32, {b, t, h, kKeySize}, 5, [](double x) { return x < 0 ? -0.25 : 0.25; });
  DeviceTensor beta = drawn(DType::kFp32, {b, t, h}, 6, [](double x) { return x > 0 ? 2 : -x / 8; });
  DeviceTensor g = drawn(DType::kFp32, {b, t, h * kGroup}, 7, [](double x) { return -std::abs(x) / 16; });
};

struct Results {
  const Inputs& in;
  DeviceTensor o{in.type, {in.b, in.t, in.h * kGroup, in.value_size}},
      lse{DType::kFp32, {in.b, in.t, in.h * kGroup}};
  DeviceTensor k_cache{in.type, {in.b, in.t, in.h, kKeySize}},
      dq{in.type, {in.b, in.t, in.h * kGroup, kKeySize}};
  DeviceTensor dk{in.type, {in.b, in.t, in.h, kKeySize}}, dv{in.type, {in.b, in.t, in.h, in.value_size}};
  DeviceTensor dw{DType::kFp32, {in.b, in.t, in.h, kKeySize}}, dbeta{DType::kFp32, {in.b, in.t, in.h}};
  DeviceTensor dg{DType::kFp32, {in.b, in.t, in.h * kGroup}};

  std::vector<const DeviceTensor*> all() const {
    return {&o, &lse, &k_cache, &dq, &dk, &dv, &dw, &dbeta, &dg};
  }
};

// A call on views of the tensors.
struct Views {
  PathAttnArgs args;
  PathAttnGradients gradients;

  explicit Views(const Results& r)
      : args{
            r.in.q.view(), r.in.k.view(), r.in.v.view(),   r.in.w.view(), r.in.beta.view(), r.in.g.view(), {},
            r.o.view(),    r.lse.view(),  r.k_cache.view()},
        gradients{r.in.d_o.view(), {},          r.dq.view(),    r.dk.view(),
                  r.dv.view(),     r.dw.view(), r.dbeta.view(), r.dg.view()} {}

  // On the head axis, `first` and `count` are of key heads.
  Views part(int axis, int64_t first, int64_t count) const {
    Views part = *this;
    auto& [a, d] = part;
    const auto cut = [&](int64_t ratio, auto&... views) {
      ((views = slice(views, axis, first * ratio, count * ratio)), ...);
    };
    cut(axis == 2 ? kGroup : 1, a.q, a.g, a.o, a.lse, d.d_o, d.dq, d.dg);
    cut(1, a.k, a.v, a.w, a.beta, a.k_cache, d.dk, d.dv, d.dw, d.dbeta);
    return part;
  }

  void forward() const { path_attn(args, workspace_of(workspace_bytes(args)).workspace(), nullptr); }

  void both_directions() const {
    const DeviceTensor workspace =
        workspace_of(std::max(workspace_bytes(args), backward_workspace_bytes(args)));
    testing::capture([&](Stream stream) {
      path_attn(args, workspace.workspace(), stream);
      path_attn_backward(args, gradients, workspace.workspace(), stream);
    })();
    EXPECT_TRUE(workspace.guards_intact());
  }
};

// Caches that hold a prefill of the first `cached` tokens, and NaN after them.
struct Decoder {
  const Results& results;
  int64_t cached;
  const Inputs& in = results.in;
  DeviceTensor v_cache = prefix(in.v, {in.b, in.t, in.h, kValueSize}),
               g_cache = prefix(in.g, {in.b, in.t, in.h * kGroup});

  DeviceTensor prefix(const DeviceTensor& tensor, std::initializer_list<int64_t> shape) const {
    std::vector<double> values = tensor.read();
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (i / tensor.view().strides[1] % in.t >= cached) values[i] = NAN;
    }
    return {tensor.view().dtype, shape, values};
  }

  PathDecodeArgs step(int64_t token) const {
    const PathAttnArgs a = Views(results).part(1, token, 1).args;
    return {a.q, a.k,   a.v, a.w,  a.beta, a.g, results.k_cache.view(), v_cache.view(), g_cache.view(),
            a.o, a.lse, {},  token};
  }

  static void run(const PathDecodeArgs& args) {
    path_attn_decode(args, workspace_of(workspace_bytes(args)).workspace(), nullptr);
  }
};

using PathAttn = testing::DeviceTest;

TEST_F(PathAttn, PrefillThenDecodeEqualsOnePass) {
  for (const auto& [type, limit] : {std::pair{DType::kFp32, 2e-5}, {DType::kBf16, 0.06}}) {
    const Inputs in{type, 2, 131, 1};
    const Results whole{in}, pieces{in};
    const Decoder decoder{pieces, 126};
    Views(whole).forward();
    Views(pieces).part(1, 0, decoder.cached).forward();
    for (int64_t token = decoder.cached; token < in.t; ++token) Decoder::run(decoder.step(token));
    EXPECT_THAT(pieces.o.read(), Pointwise(DoubleNear(limit / 10), whole.o.read()));
    EXPECT_THAT(pieces.lse.read(), Pointwise(DoubleNear(limit / 10), whole.lse.read()));
    EXPECT_THAT(pieces.k_cache.read(), Pointwise(DoubleNear(limit), whole.k_cache.read()));
    EXPECT_EQ(decoder.v_cache.read(), in.v.read());
    EXPECT_EQ(decoder.g_cache.read(), in.g.read());
  }
}

TEST_F(PathAttn, DecodeJoinsMorePiecesThanAWarpHasLanes) {
  // With zero queries and one gate throughout, the weights are a geometric series.
  constexpr int64_t kTokens = 34 * 128 + 5;
  constexpr double kGate = -1.0 / 512, kScale = 0.25;
  const Inputs in{DType::kFp32, 1, kTokens, 1};
  DeviceTensor(in.q).write(std::vector<double>(kTokens * kGroup * kKeySize, 0));
  DeviceTensor(in.g).write(std::vector<double>(kTokens * kGroup, kGate));
  const Results results{in};
  DeviceTensor(results.k_cache).write(in.k.read());
  const Decoder decoder{results, kTokens - 1};
  Decoder::run(decoder.step(kTokens - 1));

  const std::vector<double> v = in.v.read();
  double sum = 0, total = 0;
  for (int64_t t = 0; t < kTokens; ++t) {
    sum = sum * std::exp(kScale * kGate) + v[(t + 1) * kValueSize - 1];
    total = total * std::exp(kScale * kGate) + 1;
  }
  EXPECT_NEAR(results.o.read().back(), sum / total, 1e-6);
  EXPECT_NEAR(results.lse.read().back(), std::log(total), 1e-5);
}

TEST_F(PathAttn, DecodeTakesEachSequencesLengthAndSkipsPadding) {
  const Inputs in{DType::kFp32, 4, 6, 1};
  const Results ragged{in}, even{in};
  const Decoder ragged_decoder{ragged, 5}, even_decoder{even, 5};
  for (const Results* results : {&ragged, &even}) DeviceTensor(results->k_cache).write(in.k.read());
  const DeviceTensor lengths(DType::kInt64, {4}, {5, 0, -1, 6});
  PathDecodeArgs args = ragged_decoder.step(5);
  args.lengths = lengths.view();
  Decoder::run(args);
  Decoder::run(even_decoder.step(5));

  const auto tokens = [&](const DeviceTensor& tensor, int64_t batch, int64_t first, int64_t count) {
    const std::vector<double> values = tensor.read();
    const auto begin = values.begin() + (batch * in.t + first) * tensor.view().strides[1];
    return std::vector<double>(begin, begin + count * tensor.view().strides[1]);
  };
  EXPECT_EQ(tokens(ragged.o, 0, 5, 1), tokens(even.o, 0, 5, 1));
  EXPECT_EQ(tokens(ragged.k_cache, 1, 0, 1), tokens(in.k, 1, 5, 1));
  EXPECT_EQ(tokens(ragged.k_cache, 1, 1, 5), tokens(in.k, 1, 1, 5));
  EXPECT_THAT(tokens(ragged.o, 2, 5, 1), Each(0.0));
  EXPECT_THAT(tokens(ragged.o, 3, 5, 1), Each(0.0));
  EXPECT_EQ(tokens(ragged.k_cache, 2, 0, 12), tokens(in.k, 2, 0, 12));
  EXPECT_TRUE(ragged.k_cache.guards_intact() && ragged_decoder.v_cache.guards_intact());
}

void expect_same_bits(const Results& a, const Results& b) {
  for (size_t i = 0; i < a.all().size(); ++i)
    EXPECT_TRUE(a.all()[i]->read() == b.all()[i]->read()) << "result " << i;
}

TEST_F(PathAttn, GraphReplaysMatchBitForBit) {
  const Inputs in{DType::kBf16, 1, 200, 1};
  const Results first{in}, second{in};
  Views(first).both_directions();
  Views(second).both_directions();
  expect_same_bits(first, second);
}

// A long sequence alone takes one form of the forward, and in a batch that fills the GPU the other.
TEST_F(PathAttn, BothFormsOfTheForwardGiveTheSameBits) {
  const testing::SmallerGpu few({.multiprocessors = 2});
  const Inputs in{DType::kBf16, device_limits().multiprocessors, 330, 1};
  const Results whole{in}, parts{in};
  Views(whole).forward();
  for (int64_t sequence = 0; sequence < in.b; ++sequence) Views(parts).part(0, sequence, 1).forward();
  EXPECT_TRUE(whole.o.read() == parts.o.read());
  EXPECT_TRUE(whole.lse.read() == parts.lse.read());
}

// Wide heads keep shared memory so busy that a load can outlast the refill of its stage.
TEST_F(PathAttn, LongRerunsWithWideHeadsMatchBitForBit) {
#ifdef FLA_EMULATED
  GTEST_SKIP() << "only a GPU's copies can overtake a load";
#endif
  const Inputs in{DType::kBf16, 1, 8192, 2, 72};
  const Results results{in};
  Views(results).both_directions();
  const std::vector<double> first = results.dg.read();
  for (int rerun = 0; rerun < 8; ++rerun) {
    Views(results).both_directions();
    ASSERT_TRUE(results.dg.read() == first) << "rerun " << rerun;
  }
}

TEST_F(PathAttn, PassesOverHeadsAndSequencesChangeNothing) {
#ifdef FLA_EMULATED
  GTEST_SKIP() << "a call large enough for several passes needs a GPU";
#endif
  constexpr int64_t kMany = 1001, kFew = 400;
  for (const int axis : {0, 2}) {
    const Inputs in{DType::kBf16, axis == 0 ? kMany : 1, 200, axis == 2 ? kMany : 1};
    const Results whole{in}, parts{in};
    const size_t one_pass = backward_workspace_bytes(Views(whole).part(axis, 0, kFew).args);
    ASSERT_LT(backward_workspace_bytes(Views(whole).args), 2 * one_pass);
    Views(whole).both_directions();
    for (int64_t first = 0; first < kMany; first += kFew)
      Views(parts).part(axis, first, std::min(kFew, kMany - first)).both_directions();
    expect_same_bits(whole, parts);
  }
}

TEST_F(PathAttn, ASmallGpuGivesTheSameBitsOrRefusesThePlan) {
  for (const int64_t value_size : {8, 128}) {
    const Inputs in{DType::kFp16, 1, 130, 1, value_size};
    const Results usual{in}, small{in};
    Views(usual).both_directions();
    const testing::SmallerGpu little({.shared_bytes = kLeastSharedBytes});
    Views(small).both_directions();
    expect_same_bits(usual, small);
  }
  const testing::SmallerGpu little({.shared_bytes = kLeastSharedBytes});
  if (device_limits().shared_bytes > kLeastSharedBytes) return;
  const Inputs narrow{DType::kFp32, 1, 70, 1}, wide{DType::kFp32, 1, 70, 1, 128};
  const Results narrow_results{narrow}, wide_results{wide};
  Views(narrow_results).forward();
  EXPECT_THAT(testing::error_of(Error::Kind::kUnsupported,
                                [&] { backward_workspace_bytes(Views(narrow_results).args); }),
              HasSubstr("needs 115 KB of shared memory"));
  EXPECT_THAT(
      testing::error_of(Error::Kind::kUnsupported, [&] { workspace_bytes(Views(wide_results).args); }),
      HasSubstr("needs 131 KB of shared memory"));
}

TEST_F(PathAttn, BrokenOffsetsStayInBounds) {
  const Inputs in{DType::kBf16, 1, 140, 1};
  const Results results{in};
  const DeviceTensor offsets(DType::kInt32, {4}, {70, 1 << 30, -5, 135});
  Views views(results);
  views.args.cu_seqlens = offsets.view();
  views.both_directions();
  for (const DeviceTensor* tensor : results.all()) EXPECT_TRUE(tensor->guards_intact());
}

TEST_F(PathAttn, BadArgumentsAreNamed) {
  const Inputs in{DType::kBf16, 1, 4, 1};
  const Results results{in};
  const auto invalid = [](const std::function<void()>& call) {
    return testing::error_of(Error::Kind::kInvalid, call);
  };
  Views views(results);
  EXPECT_THAT(invalid([&] { path_attn(views.args, {}, nullptr); }), HasSubstr("workspace"));
  views.args.g = {};
  EXPECT_THAT(invalid([&] { check(views.args, views.gradients); }), HasSubstr("dg is given"));
  views.args.lse = {};
  EXPECT_THAT(invalid([&] { check(views.args, views.gradients); }), HasSubstr("lse"));

  const Decoder decoder{results, 3};
  PathDecodeArgs step = decoder.step(3);
  step.length = 4;
  EXPECT_THAT(invalid([&] { check(step); }), HasSubstr("length is 4, and the caches hold 4 tokens"));
  step.g_cache = {};
  EXPECT_THAT(invalid([&] { check(step); }), HasSubstr("g and g_cache"));
}

}  // namespace
}  // namespace fla_verify::gpu
