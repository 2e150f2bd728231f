// The serving arguments. Each stored state is held to a plain call on the tokens that lead to it.
#include <gmock/gmock.h>

#include <cmath>
#include <list>
#include <numeric>

#include "gpu/recurrences/recurrence.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::HasSubstr;
using enum DType;
using enum Recurrence;
using Values = std::vector<double>;

constexpr int64_t kSlots = 12;

struct Form {
  Recurrence op;
  int64_t keys, values;
  DType state_type;
  bool v_first;
};

std::ostream& operator<<(std::ostream& stream, const Form& form) {
  return stream << "K" << form.keys << "V" << form.values;
}

Values rows_of(const Values& all, size_t width, const std::vector<int>& rows) {
  Values some;
  for (const int row : rows) some.insert(some.end(), &all[row * width], &all[row * width] + width);
  return some;
}

std::vector<int> range(int begin, int end) {
  std::vector<int> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

// A call with one head, on some of the tokens that every call draws from.
class Call {
 public:
  RecurrenceArgs args;
  DeviceTensor o;

  Call(const Form& form, const std::vector<int>& tokens)
      : o(kBf16, {1, std::ssize(tokens), 1, form.values}), form_(form) {
    const auto input = [&](int64_t width, double step, double mean = 0) {
      Values all = small_values((std::ranges::max(tokens) + 1) * width, tensors_.size(), step);
      for (double& x : all) x += mean;
      return add(kBf16, {1, std::ssize(tokens), 1, width}, rows_of(all, width, tokens)).view();
    };
    args = {.op = form.op,
            .q = input(form.keys, 0.25),
            .k = input(form.keys, 0.25),
            .v = input(form.values, 0.03125),
            .g = input(form.op == kGatedOjaRule ? form.values : form.keys, 0x1p-10, -0x1p-8),
            .o = o.view(),
            .use_k_l2norm = true,
            .forward_only = true};
    if (form.op == kGatedDeltaRule) args.g.rank = 3;
  }

  DeviceTensor& add(DType dtype, std::initializer_list<int64_t> shape, const Values& values) {
    return tensors_.emplace_back(dtype, shape, values);
  }
  Output indices(const Values& values) { return add(kInt64, {std::ssize(values)}, values).view(); }

  DeviceTensor& states(Output& view, DType dtype, int64_t count) {
    view = tensors_.emplace_back(DeviceTensor(dtype, {count, 1, form_.keys, form_.values})).view();
    if (form_.v_first) view.strides = {view.strides[0], view.strides[1], 1, form_.keys};
    return tensors_.back();
  }

  DeviceTensor& pool(const Values& values) {
    DeviceTensor& tensor = states(args.final_state, form_.state_type, std::ssize(values) / size());
    tensor.write(values);
    args.initial_state = args.final_state;
    return tensor;
  }

  std::function<void()> captured() {
    const auto words = static_cast<int64_t>(plan(args).forward_workspace_bytes / 4);
    const Workspace workspace = tensors_.emplace_back(DeviceTensor(kFp32, {words})).workspace();
    return capture([this, workspace](Stream stream) { recurrence(args, workspace, stream); });
  }

  int64_t size() const { return form_.keys * form_.values; }
  bool guards_intact() const {
    return o.guards_intact() && std::ranges::all_of(tensors_, &DeviceTensor::guards_intact);
  }

 private:
  Form form_;
  std::list<DeviceTensor> tensors_;
};

class Serving : public DeviceTest, public ::testing::WithParamInterface<Form> {
 protected:
  const Form& form_ = GetParam();
  const size_t size_ = form_.keys * form_.values;
  const Values pool_ = small_values(kSlots * size_, 99, 0.03125), zeros_ = Values(size_);

  Values row(const Values& states, int slot) const { return rows_of(states, size_, {slot}); }

  // The outputs and the final state of a plain call, whose state stays in fp32.
  std::pair<Values, Values> alone(const std::vector<int>& tokens, const Values& start) const {
    Form plain = form_;
    plain.state_type = kFp32;
    Call call(plain, tokens);
    const DeviceTensor& state = call.pool(start);
    call.args.kernel = RecurrenceKernel::kRecurrent;
    call.captured()();
    return {call.o.read(), state.read()};
  }
};

double distance(const Values& got, const Values& expected) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += (got.at(i) - expected[i]) * (got.at(i) - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(difference / size);
}

// The first sequence's second token overwrites the state that its later branches start from. The second
// sequence is padding, and the last token has no owner.
TEST_P(Serving, EachDraftOfATreeFollowsItsOwnAncestors) {
  Call call(form_, range(0, 10));
  const DeviceTensor& pool = call.pool(pool_);
  const DeviceTensor& token_states = call.states(call.args.token_states, form_.state_type, 10);
  DeviceTensor& accepted = call.add(kInt32, {3}, {1, 1, 1});
  call.args.num_accepted_tokens = accepted.view();
  call.args.cu_seqlens = call.indices({0, 6, 7, 9});
  call.args.state_indices =
      call.add(kInt32, {3, 6}, {4, 2, 9, -1, 0, 7, -1, 1, 1, 1, 1, 1, 11, 3, 5, 5, 5, 5}).view();
  call.args.parent_tokens = call.add(kInt64, {1, 10}, {-1, 0, 0, 1, -1, 3, -1, -1, 0, 0}).view();
  const auto replay = call.captured();
  accepted.write({2, 0, 0});
  replay();

  struct Draft {
    std::vector<int> path;
    int start, slot;
  };
  const Values after = pool.read(), o = call.o.read(), stored = token_states.read();
  for (const auto& [path, start, slot] : std::vector<Draft>{{{0}, 2, 4},
                                                            {{0, 1}, 2, 2},
                                                            {{0, 2}, 2, 9},
                                                            {{0, 1, 3}, 2, -1},
                                                            {{4}, 2, 0},
                                                            {{0, 1, 3, 5}, 2, 7},
                                                            {{7}, 11, 11},
                                                            {{7, 8}, 11, 3}}) {
    SCOPED_TRACE(path.back());
    const auto [outputs, state] = alone(path, row(pool_, start));
    EXPECT_LE(distance(rows_of(o, form_.values, {path.back()}),
                       rows_of(outputs, form_.values, {static_cast<int>(path.size()) - 1})),
              2e-3);
    EXPECT_LE(distance(row(stored, path.back()), state), form_.state_type == kFp32 ? 1e-6 : 3e-3);
    EXPECT_TRUE(slot < 0 || row(after, slot) == row(stored, path.back()));
  }
  EXPECT_EQ(rows_of(after, size_, {1, 5, 6, 8, 10}), rows_of(pool_, size_, {1, 5, 6, 8, 10}));
  EXPECT_EQ(rows_of(o, form_.values, {6, 9}), Values(2 * form_.values));
  EXPECT_TRUE(call.guards_intact());
}

TEST_P(Serving, APrefillOnAPoolStoresItsCheckpointsFromChunks) {
  Call call(form_, range(0, 205));
  const DeviceTensor& pool = call.pool(pool_);
  const DeviceTensor &at_offsets = call.states(call.args.checkpoint_state, form_.state_type, 3),
                     &regular = call.states(call.args.checkpoints, kFp32, 3);
  call.args.cu_seqlens = call.indices({0, 75, 77, 205});
  call.args.state_indices = call.indices({3, -1, 3});
  call.args.has_initial_state = call.indices({1, 1, 0});
  call.args.final_state_indices = call.indices({8, 1, -1});
  call.args.checkpoint_offsets = call.indices({67, 1, 128});
  ASSERT_EQ(plan(call.args).kernel, RecurrenceKernel::kChunk);
  call.captured()();

  const Values after = pool.read(), fresh = alone(range(77, 205), zeros_).second;
  EXPECT_LE(distance(row(after, 8), alone(range(0, 75), row(pool_, 3)).second), 0.01);
  EXPECT_LE(distance(row(at_offsets.read(), 0), alone(range(0, 67), row(pool_, 3)).second), 0.01);
  EXPECT_LE(distance(row(at_offsets.read(), 2), fresh), 0.01);
  EXPECT_LE(distance(row(regular.read(), 0), alone(range(0, 64), row(pool_, 3)).second), 0.01);
  EXPECT_LE(distance(row(regular.read(), 2), fresh), 0.01);
  EXPECT_EQ(rows_of(after, size_, range(0, 8)), rows_of(pool_, size_, range(0, 8)));
  EXPECT_TRUE(call.guards_intact());
}

INSTANTIATE_TEST_SUITE_P(Forms, Serving,
                         ::testing::Values(Form{kGatedDeltaRule, 128, 32, kBf16, true},
                                           Form{kKda, 128, 16, kFp32, true}, Form{kKda, 32, 40, kFp32, true},
                                           Form{kKda, 13, 30, kFp16, false}, Form{kKda, 24, 40, kBf16, false},
                                           Form{kGatedOjaRule, 136, 40, kFp32, false}));

using BrokenIndices = DeviceTest;

TEST_F(BrokenIndices, WriteNothingOutside) {
  for (const bool drafts : {false, true}) {
    Call call({kKda, 16, 16, kBf16, true}, range(0, drafts ? 6 : 140));
    call.pool(Values(2 * call.size()));
    call.states(call.args.checkpoint_state, kBf16, 3);
    call.states(call.args.checkpoints, kBf16, 1);
    call.args.cu_seqlens = call.indices({0, 0x1p40, -3, 500});
    call.args.checkpoint_offsets = call.indices({0x1p33, -0x1p33, 139});
    call.args.checkpoints_before = true;
    if (drafts) {
      call.args.state_indices = call.add(kInt64, {3, 2}, {2, 0, 0x1p32, 1, 1, 0x1p32}).view();
      call.args.num_accepted_tokens = call.indices({0x1p32, 3, -9});
      call.args.parent_tokens = call.add(kInt64, {1, 6}, {0, 5, 0x1p40, -0x1p40, 4, 2}).view();
    } else {
      call.args.state_indices = call.indices({0, 2, 1});
      call.args.final_state_indices = call.indices({2, 0, 0x1p32});
    }
    call.captured()();
    EXPECT_TRUE(call.guards_intact());
  }
}

TEST_F(BrokenIndices, ThatContradictOneAnotherAreNamed) {
  const auto complaint = [](const std::function<void(RecurrenceArgs&, Input)>& spoil) {
    Call call({kKda, 16, 16, kFp32, true}, range(0, 4));
    call.pool(Values(call.size()));
    spoil(call.args, call.indices({0}));
    return error_of(Error::Kind::kInvalid, [&] { plan(call.args); });
  };
  EXPECT_THAT(complaint([](auto& a, Input one) { a.final_state_indices = one; }),
              HasSubstr("final_state_indices is given without state_indices"));
  EXPECT_THAT(complaint([](auto& a, Input one) { a.checkpoint_offsets = one; }),
              HasSubstr("checkpoint_offsets is given without checkpoint_state"));
  EXPECT_THAT(complaint([](auto& a, Input one) { a.state_indices = a.num_accepted_tokens = one; }),
              HasSubstr("state_indices has shape [1], but must be [N=1, S]"));
  EXPECT_THAT(complaint([](auto& a, Input one) {
                a.num_accepted_tokens = one;
                a.state_indices = dense(one.data, one.dtype, {1, 1});
              }),
              HasSubstr("1 columns, for T=4"));
  EXPECT_THAT(complaint([](auto& a, Input one) {
                a.state_indices = a.final_state_indices = one;
                a.disable_state_update = true;
              }),
              HasSubstr("final_state_indices and disable_state_update are both given"));
  EXPECT_THAT(complaint([](auto& a, Input) { a.checkpoints = a.final_state; }), HasSubstr("[NC=0, HV=1"));
}

}  // namespace
}  // namespace fla_verify::gpu::testing
