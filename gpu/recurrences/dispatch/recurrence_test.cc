// The library's contract for the recurrences, on both kernels. Their accuracy is the verifier's to judge.
#include <gmock/gmock.h>

#include <cmath>
#include <list>
#include <optional>

#include "gpu/core/runtime.h"
#include "gpu/recurrences/recurrence.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::HasSubstr;
using enum Recurrence;
using enum RecurrenceKernel;

constexpr int64_t kSequences = 3;

struct Sizes {
  int64_t heads = 2, keys = 24, values = 40;
  double key_step = 0.0625;
};

// A packed call with grouped heads and every gradient, and the memory that it uses.
class Problem {
 public:
  DeviceTensor offsets{DType::kInt64, {kSequences + 1}, {0, 70, 70, 85}};
  RecurrenceArgs args;
  RecurrenceGradients gradients;

  Problem(Recurrence op, RecurrenceKernel kernel, int64_t tokens = 90, Sizes sizes = {})
      : args{.op = op, .cu_seqlens = offsets.view(), .kernel = kernel} {
    const auto [heads, keys, values, key_step] = sizes;
    add(args.q, gradients.dq, DType::kBf16, {1, tokens, 1, keys}, 0.25);
    add(args.k, gradients.dk, DType::kBf16, {1, tokens, 1, keys}, key_step);
    add(args.v, gradients.dv, DType::kBf16, {1, tokens, heads, values}, 0.0625);
    add(args.initial_state, gradients.dinitial_state, DType::kFp32, {kSequences, heads, keys, values}, 0.25);
    if (op != kSimpleGla && op != kGla)
      add(args.beta, gradients.dbeta, DType::kFp32, {1, tokens, heads}, 0.125, 0.5);
    if (op == kGatedDeltaRule || op == kSimpleGla) {
      add(args.g, gradients.dg, DType::kFp32, {1, tokens, heads}, 0.005, -0.02);
    } else if (op != kDeltaRule) {
      add(args.g, gradients.dg, DType::kFp32, {1, tokens, heads, op == kGatedOjaRule ? values : keys}, 0.005,
          -0.02);
    }
    add(gradients.d_o, args.o, DType::kBf16, {1, tokens, heads, values}, 0.25);
    add(gradients.dfinal_state, args.final_state, DType::kFp32, {kSequences, heads, keys, values}, 0.25);
    take_workspaces();
  }

  // Lists these sequences for both directions, and returns their summaries.
  std::pair<std::vector<double>, std::vector<double>> run_with_summaries(const DeviceTensor& listed) {
    args.unfinished_sequences = args.resumed_sequences = listed.view();
    take_workspaces();
    const auto [count, heads, x, y] =
        std::array{listed.view().shape[0], args.v.shape[2], args.k.shape[3], args.v.shape[3]};
    const DeviceTensor forward(DType::kFp32, {count, heads, y + x, x}),
        backward(DType::kFp32, {count, heads, y, x});
    summarize(args, forward.view(), saved_, nullptr);
    recurrence(args, saved_, nullptr);
    summarize_backward(args, gradients, backward.view(), saved_, scratch_, nullptr);
    recurrence_backward(args, gradients, saved_, scratch_, nullptr);
    EXPECT_TRUE(forward.guards_intact() && backward.guards_intact() && guards_intact());
    return {forward.read(), backward.read()};
  }

  std::vector<double> read(const Input& tensor) const {
    const auto holds = [&](const DeviceTensor& own) { return own.view().data == tensor.data; };
    const auto result = std::ranges::find_if(results_, holds);
    return (result != results_.end() ? result : std::ranges::find_if(others_, holds))->read();
  }

  void run(Stream stream) const {
    recurrence(args, saved_, stream);
    recurrence_backward(args, gradients, saved_, scratch_, stream);
  }

  std::vector<std::vector<double>> results() const {
    std::vector<std::vector<double>> all;
    for (const DeviceTensor& tensor : results_) all.push_back(tensor.read());
    return all;
  }

  bool guards_intact() const {
    const auto intact = [](const DeviceTensor& tensor) { return tensor.guards_intact(); };
    return std::ranges::all_of(results_, intact) && std::ranges::all_of(others_, intact);
  }

 private:
  // An input, and the result of the same shape.
  void add(Input& input, Output& result, DType dtype, std::initializer_list<int64_t> shape, double step,
           double mean = 0) {
    size_t count = 1;
    for (const int64_t size : shape) count *= size;
    std::vector<double> values = small_values(count, others_.size(), step);
    for (double& value : values) value += mean;
    input = others_.emplace_back(dtype, shape, values).view();
    result = results_.emplace_back(dtype, shape).view();
  }

  void take_workspaces() {
    const RecurrencePlan planned = plan(args);
    saved_ = take(planned.forward_workspace_bytes);
    scratch_ = take(planned.backward_workspace_bytes);
  }

  Workspace take(size_t bytes) {
    others_.push_back({DType::kFp32, {static_cast<int64_t>(bytes / sizeof(float))}});
    return others_.back().workspace();
  }

  std::list<DeviceTensor> results_, others_;
  Workspace saved_, scratch_;
};

double relative_difference(const std::vector<double>& a, const std::vector<double>& b) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    difference += (a[i] - b[i]) * (a[i] - b[i]);
    size += b[i] * b[i];
  }
  return std::sqrt(difference / size);
}

void expect_close(const Problem& chunked, const Problem& recurrent) {
  const auto got = chunked.results(), expected = recurrent.results();
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_LE(relative_difference(got[i], expected[i]), 0.02) << "result " << i;
  }
}

void expect_agreement(const Problem& chunked, const Problem& recurrent) {
  chunked.run(nullptr);
  recurrent.run(nullptr);
  expect_close(chunked, recurrent);
}

using LongSequence = DeviceTest;

// With so few heads, segments are 512 tokens long. The first and the last sequence are cut into four each,
// and the one between them stays whole.
TEST_F(LongSequence, SegmentsJoinUp) {
  Problem chunked(kDeltaRule, kChunk, 3200), recurrent(kDeltaRule, kRecurrent, 3200);
  chunked.offsets.write({0, 1540, 1543, 3190});
  recurrent.offsets.write({0, 1540, 1543, 3190});
  expect_agreement(chunked, recurrent);
}

// The first sequence is cut, and the last is not. Keys are small, so that F keeps much of the state.
TEST_F(LongSequence, SummariesMapOneEndToTheOther) {
  constexpr int64_t kX = 24, kY = 8, kState = kX * kY;
  Problem problem(kDeltaRule, kChunk, 1560, {.heads = 1, .keys = kX, .values = kY, .key_step = 0x1p-7});
  problem.offsets.write({0, 1540, 1540, 1560});
  const auto [forward, backward] = problem.run_with_summaries({DType::kInt32, {2}, {0, 2}});
  const auto initial = problem.read(problem.args.initial_state),
             dfinal = problem.read(problem.gradients.dfinal_state);
  std::vector<double> final = initial, dinitial = dfinal;  // as the empty sequence leaves them
  for (int64_t i = 0; i < 2 * kState; ++i) {
    const int64_t n = i / kState, y = i % kState / kX, x = i % kX, state = 2 * n * kState + y;
    const double* f = &forward[(n * (kY + kX) + kY) * kX];
    double &end = final[state + x * kY] = forward[i + n * kX * kX],
           &start = dinitial[state + x * kY] = backward[i];
    for (int64_t k = 0; k < kX; ++k) {
      end += initial[state + k * kY] * f[k * kX + x];
      start += dfinal[state + k * kY] * f[x * kX + k];
    }
  }
  EXPECT_LE(relative_difference(final, problem.read(problem.args.final_state)), 0.002);
  EXPECT_LE(relative_difference(dinitial, problem.read(problem.gradients.dinitial_state)), 0.002);
}

TEST_F(LongSequence, BrokenOffsetsWriteNothingOutside) {
  Problem problem(kDeltaRule, kChunk, 1600);
  problem.offsets.write({-7, 0x1p40, 30, 5000});
  problem.run(nullptr);
  EXPECT_TRUE(problem.guards_intact());
}

using FusedScan = DeviceTest;

// With these heads the device fuses the scan with its neighbour for the first offsets, and not for the
// second.
TEST_F(FusedScan, OneGraphServesBothChoices) {
  const SmallerGpu few({.multiprocessors = 4});
  const Sizes sizes{.heads = device_limits().multiprocessors / 4, .keys = 72, .values = 72};
  for (const Recurrence op : {kGatedOjaRule, kKda}) {
    Problem chunked(op, kChunk, 70, sizes), recurrent(op, kRecurrent, 70, sizes);
    const auto replay = capture([&](Stream stream) { chunked.run(stream); });
    for (const std::vector<double>& offsets : {std::vector<double>{0, 20, 45, 70}, {0, 66, 66, 70}}) {
      chunked.offsets.write(offsets);
      recurrent.offsets.write(offsets);
      replay();
      recurrent.run(nullptr);
      expect_close(chunked, recurrent);
    }
  }
}

// The two heads share their keys, so the second block of each sequence adds to the first one's dq and dk. The
// small GPU chooses the fused kernels for the first offsets, and declines them for the second.
TEST_F(FusedScan, HeadGatesKeepTheirBitsInTheBatchInvariantMode) {
  const auto results = [](int multiprocessors, const std::vector<double>& offsets) {
    const SmallerGpu few({.multiprocessors = multiprocessors});
    Problem problem(kGatedDeltaRule, kChunk, 200, {.keys = 72, .values = 72});
    problem.args.batch_invariant = true;
    problem.offsets.write(offsets);
    problem.run(nullptr);
    return problem.results();
  };
  for (const std::vector<double>& offsets : {std::vector<double>{0, 70, 135, 200}, {0, 200, 200, 200}})
    EXPECT_EQ(results(4, offsets), results(132, offsets));
}

using SmallGpu = DeviceTest;

// Every plan either runs to the end of its backward, or is refused; and the standard sizes are never refused.
TEST_F(SmallGpu, ACallThatIsPlannedRuns) {
  const SmallerGpu small({.shared_bytes = kLeastSharedBytes});
  int refused = 0;
  for (const Recurrence op : {kGatedOjaRule, kGatedDeltaRule, kKda}) {
    for (const RecurrenceKernel kernel : {kChunk, kRecurrent}) {
      for (const Sizes sizes : {Sizes{1, 128, 128}, Sizes{1, 136, 8}, Sizes{1, 8, 200}}) {
        std::optional<Problem> problem;
        const std::string error =
            error_of(Error::Kind::kUnsupported, [&] { problem.emplace(op, kernel, 9, sizes); });
        if (problem) {
          problem->run(nullptr);
          EXPECT_TRUE(problem->guards_intact());
        } else {
          EXPECT_THAT(error, HasSubstr("KB of shared memory"));
          EXPECT_NE(sizes.keys, 128);
          ++refused;
        }
      }
    }
  }
  EXPECT_EQ(refused > 0, device_limits().shared_bytes == kLeastSharedBytes);
}

class EachRecurrence : public DeviceTest, public ::testing::WithParamInterface<Recurrence> {};

TEST_P(EachRecurrence, TheTwoKernelsAgree) {
  expect_agreement({GetParam(), kChunk}, {GetParam(), kRecurrent});
}

TEST_P(EachRecurrence, AGraphReadsTheOffsetsWhenItIsReplayed) {
  for (const RecurrenceKernel kernel : {kChunk, kRecurrent}) {
    Problem captured(GetParam(), kernel), direct(GetParam(), kernel);
    const auto replay = capture([&](Stream stream) { captured.run(stream); });
    captured.offsets.write({0, 1, 20, 90});
    direct.offsets.write({0, 1, 20, 90});
    replay();
    direct.run(nullptr);
    EXPECT_EQ(captured.results(), direct.results());
  }
}

TEST_P(EachRecurrence, BrokenOffsetsWriteNothingOutside) {
  for (const RecurrenceKernel kernel : {kChunk, kRecurrent}) {
    Problem problem(GetParam(), kernel);
    problem.offsets.write({-7, 0x1p40, 80, 5000});
    problem.run(nullptr);
    EXPECT_TRUE(problem.guards_intact());
  }
}

INSTANTIATE_TEST_SUITE_P(All, EachRecurrence,
                         ::testing::Values(kGatedOjaRule, kDeltaRule, kGatedDeltaRule, kKda, kSimpleGla,
                                           kGla));

// Planning follows no pointer, so these need no device.
RecurrenceArgs oja_of(int64_t tokens, DType dtype = DType::kBf16) {
  static float anything = 0;
  const Output keys = dense(static_cast<void*>(&anything), dtype, {2, tokens, 2, 64});
  const Output values = dense(static_cast<void*>(&anything), dtype, {2, tokens, 4, 32});
  return {.op = kGatedOjaRule, .q = keys, .k = keys, .v = values, .o = values};
}

std::string complaint(Error::Kind kind, const std::function<void(RecurrenceArgs&)>& spoil) {
  RecurrenceArgs args = oja_of(100);
  spoil(args);
  return error_of(kind, [&] { plan(args); });
}

TEST(RecurrencePlan, PicksChunksWhereTheyServeAndPay) {
  EXPECT_EQ(plan(oja_of(100)).kernel, kChunk);
  EXPECT_EQ(plan(oja_of(4)).kernel, kRecurrent);
  EXPECT_EQ(plan(oja_of(100, DType::kFp32)).kernel, kRecurrent);
}

TEST(RecurrencePlan, NamesWhatIsInvalid) {
  constexpr Error::Kind kInvalid = Error::Kind::kInvalid;
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.k = {}; }), HasSubstr("gated_oja_rule: k is absent"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.k.shape[3] = 48; }),
              HasSubstr("k has shape [2, 100, 2, 48], but must be [B=2, T=100, H=2, K=64]"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.v.shape[2] = 3; }),
              HasSubstr("HV=3 is not a positive multiple of H=2"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.q.dtype = DType::kInt32; }), HasSubstr("q is int32"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.v.data = nullptr; }), HasSubstr("a null pointer"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.o.strides[1] = 0; }),
              HasSubstr("o has stride 0 on axis 1"));
  EXPECT_THAT(complaint(kInvalid, [](auto& a) { a.cu_seqlens = dense(a.q.data, DType::kInt32, {3}); }),
              HasSubstr("cu_seqlens is given with B=2"));
  EXPECT_THAT(error_of(kInvalid, [] { recurrence(oja_of(100), {}, nullptr); }),
              HasSubstr("workspace has 0 bytes"));
}

TEST(RecurrencePlan, TellsUnsupportedFromInvalid) {
  constexpr Error::Kind kUnsupported = Error::Kind::kUnsupported;
  EXPECT_THAT(complaint(kUnsupported, [](auto& a) { a.q.shape[3] = a.k.shape[3] = 300; }),
              HasSubstr("K=300 is above 256"));
  const auto mix_types = [](RecurrenceArgs& args) {
    args.q.dtype = DType::kFp32;
    args.kernel = kChunk;
  };
  EXPECT_THAT(complaint(kUnsupported, mix_types), HasSubstr("q, k and v are fp32, bf16 and bf16"));
}

TEST(RecurrencePlan, ForwardOnlySavesNothingAndRefusesABackward) {
  RecurrenceArgs args = oja_of(100);
  args.op = kDeltaRule;
  const size_t with_backward = plan(args).forward_workspace_bytes;
  args.forward_only = true;
  EXPECT_EQ(plan(args).saved_bytes, 0U);
  EXPECT_LT(plan(args).forward_workspace_bytes, with_backward);
  EXPECT_THAT(error_of(Error::Kind::kInvalid, [&] { recurrence_backward(args, {}, {}, {}, nullptr); }),
              HasSubstr("forward_only"));
}

}  // namespace
}  // namespace fla_verify::gpu::testing
