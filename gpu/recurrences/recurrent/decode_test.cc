// States of every type and layout, in the decode kernel and the recurrent one. The verifier judges the call
// with fp32 states in the usual layout, and these tests hold the others to it.
#include <gmock/gmock.h>

#include <cmath>
#include <list>
#include <numeric>

#include "gpu/recurrences/recurrence.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using enum DType;
using enum Recurrence;

struct Call {
  Recurrence op;
  int64_t keys, values;
  std::vector<double> offsets;
  int64_t tokens;
};

std::ostream& operator<<(std::ostream& stream, const Call& call) {
  return stream << "K" << call.keys << "V" << call.values;
}

struct Storage {
  DType initial = kFp32, final = kFp32;
  bool v_first = false, in_place = false, pooled = false;
};

struct Results {
  std::vector<double> o, state;  // the state as [N, HV, K, V]
};

// Swaps the last two axes.
std::vector<double> transposed(const std::vector<double>& x, size_t rows, size_t columns) {
  std::vector<double> result(x.size());
  for (size_t i = 0; i < x.size(); ++i)
    result[i - i % (rows * columns) + i % columns * rows + i / columns % rows] = x[i];
  return result;
}

Results run(const Call& call, const Storage& storage) {
  const auto& [op, keys, values, offsets, tokens] = call;
  const int64_t heads = 2;
  const auto sequences = static_cast<int64_t>(offsets.size() - 1);
  std::list<DeviceTensor> inputs;
  const auto input = [&](std::initializer_list<int64_t> shape, double step) {
    size_t count = 1;
    for (const int64_t size : shape) count *= size;
    return inputs.emplace_back(kFp32, shape, small_values(count, inputs.size(), step)).view();
  };
  const std::vector<double> first = small_values(sequences * heads * keys * values, 99, 0.25);
  const DeviceTensor initial(storage.initial, {sequences, heads, keys, values},
                             storage.v_first ? transposed(first, keys, values) : first);
  const DeviceTensor other(storage.final, {sequences, heads, keys, values}),
      o(kFp32, {1, tokens, heads, values});
  const DeviceTensor& final = storage.in_place ? initial : other;
  const DeviceTensor cu_seqlens(kInt32, {sequences + 1}, offsets);
  std::vector<double> slots(sequences);
  std::iota(slots.begin(), slots.end(), 0);
  const DeviceTensor state_indices(kInt64, {sequences}, slots);
  const auto laid_out = [&](Output state) {
    if (storage.v_first) state.strides = {state.strides[0], state.strides[1], 1, state.shape[2]};
    return state;
  };
  const RecurrenceArgs args{.op = op,
                            .q = input({1, tokens, 1, keys}, 0.25),
                            .k = input({1, tokens, 1, keys}, 0.25),
                            .v = input({1, tokens, heads, values}, 0.03125),
                            .g = input({1, tokens, heads, op == kKda ? keys : values}, 0.5),
                            .beta = input({1, tokens, heads}, 0.5),
                            .initial_state = laid_out(initial.view()),
                            .cu_seqlens = cu_seqlens.view(),
                            .A_log = input({heads}, 0.125),
                            .state_indices = storage.pooled ? state_indices.view() : Output{},
                            .o = o.view(),
                            .final_state = laid_out(final.view()),
                            .use_k_l2norm = true,
                            .beta_is_logit = true};
  recurrence(args, {}, nullptr);
  EXPECT_TRUE(o.guards_intact() && final.guards_intact());
  return {o.read(), storage.v_first ? transposed(final.read(), values, keys) : final.read()};
}

// The elements that are further from the fp32 result than one rounding to nearest, and fp32's own error.
int64_t count_misses(const std::vector<double>& got, const std::vector<double>& expected, DType dtype) {
  const int digits = dtype == kBf16 ? 8 : dtype == kFp16 ? 11 : 24;
  int64_t misses = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double half_step = expected[i] == 0 ? 0 : std::ldexp(1.0, std::ilogb(expected[i]) - digits);
    misses += !(std::abs(got[i] - expected[i]) <= half_step + 2e-6);
  }
  return misses;
}

class States : public DeviceTest, public ::testing::WithParamInterface<Call> {};

TEST_P(States, AreRoundedOnceInAnyTypeAndLayout) {
  const Results expected = run(GetParam(), {});
  for (Storage storage : {Storage{.in_place = true}, Storage{kBf16, kBf16, false, true, true},
                          Storage{kFp16, kFp16}, Storage{kBf16, kFp32}, Storage{kFp32, kBf16}}) {
    for (const bool v_first : {false, true}) {
      storage.v_first = v_first;
      const Results got = run(GetParam(), storage);
      SCOPED_TRACE(::testing::Message() << static_cast<int>(storage.initial) << " to "
                                        << static_cast<int>(storage.final) << ", v_first " << v_first);
      EXPECT_EQ(count_misses(got.o, expected.o, kFp32), 0);
      EXPECT_EQ(count_misses(got.state, expected.state, storage.final), 0);
    }
  }
}

// Decode, where a sequence has three tokens after all and the last token has no owner; then the recurrent
// kernel.
INSTANTIATE_TEST_SUITE_P(Calls, States,
                         ::testing::Values(Call{kKda, 128, 72, {0, 1, 1, 4, 4, 4}, 5},
                                           Call{kGatedOjaRule, 136, 160, {0, 1, 1, 4, 4, 4}, 5},
                                           Call{kKda, 13, 30, {0, 1, 2}, 2},
                                           Call{kGatedOjaRule, 24, 8, {0, 1}, 1},
                                           Call{kKda, 64, 42, {0, 9, 12}, 12},
                                           Call{kGatedOjaRule, 40, 128, {0, 9}, 9}));

}  // namespace
}  // namespace fla_verify::gpu::testing
