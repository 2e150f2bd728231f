// On simple_gla with K = V = 1, q = k = 1 and no gate, a state is the sum of the values that led to it.
#include "reference/core/serving.h"

#include <gmock/gmock.h>

#include <cmath>

#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Values = std::vector<double>;

Tensor slot_indices(const Values& values, Shape shape = {}) {
  return {DType::int32, shape.empty() ? Shape{std::ssize(values)} : std::move(shape), values};
}

Tensor states(const Values& values) { return {DType::fp32, {std::ssize(values), 1, 1, 1}, values}; }

Call sums(int64_t batch, const Values& v, Tensors more, const Options& options = {}) {
  const Shape shape{batch, std::ssize(v) / batch, 1, 1};
  const Tensor ones(DType::fp32, shape, Values(v.size(), 1));
  more.insert({{"q", ones}, {"k", ones}, {"v", Tensor(DType::fp32, shape, v)}});
  return {find_operator("simple_gla"), more, options};
}

// The noise model without rounding must agree.
Values result(const Call& call, const std::string& name) {
  EXPECT_EQ(evaluate_chunked(call, {}).at(name).values(), evaluate_oracle(call).at(name).values());
  return evaluate_oracle(call).at(name).values();
}

std::string serving_refusal(const Tensors& tensors) {
  Tensors all = tensors;
  all.emplace("initial_state", states(Values(all.contains("state_indices") ? 4 : 2)));
  try {
    sums(2, {1, 2, 3, 4}, all);
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

TEST(Serving, ReadsAndWritesSeparateSlots) {
  const Call call = sums(4, {1, 2, 3, 4},
                         {{"initial_state", states({100, 200, 300, 400})},
                          {"state_indices", slot_indices({0, 0, 2, -1})},
                          {"final_state_indices", slot_indices({1, -1, 2, 3})},
                          {"has_initial_state", slot_indices({1, 1, 0, 1})}});
  EXPECT_THAT(result(call, "final_state"), ElementsAre(100, 101, 3, 400));
  EXPECT_THAT(result(call, "o"), ElementsAre(101, 102, 3, 0));
}

TEST(Serving, StartsFromTheLastAcceptedDraftOrTheFirstColumn) {
  const Call call = sums(2, {1, 2, 3, 4},
                         {{"initial_state", states({100, 200, 300, 400, 500, 600})},
                          {"state_indices", slot_indices({5, -1, 3, 0, 1, 2}, {2, 3})},
                          {"num_accepted_tokens", slot_indices({3, 0})}});
  EXPECT_THAT(result(call, "final_state"), ElementsAre(103, 107, 300, 400, 500, 401));
  EXPECT_THAT(result(call.with_option(kDisableStateUpdate, "true"), "final_state"),
              ElementsAre(100, 200, 300, 400, 500, 600));
}

TEST(Serving, FollowsATreeOfDrafts) {
  const Call call = sums(1, {1, 2, 4, 8, 16},
                         {{"initial_state", states({100, 200})},
                          {"state_indices", slot_indices({0})},
                          {"parent_tokens", slot_indices({-1, 0, 0, -1, 2}, {1, 5})},
                          {"token_state_indices", slot_indices({-1, -1, 1, -1, -1}, {1, 5})}},
                         {{kOutputTokenStates, "true"}});
  EXPECT_THAT(result(call, "token_states"), ElementsAre(101, 103, 105, 108, 121));
  EXPECT_THAT(result(call, "o"), ElementsAre(101, 103, 105, 108, 121));
  EXPECT_THAT(result(call, "final_state"), ElementsAre(100, 105));
}

TEST(Serving, TakesCheckpointsWithinEachSequence) {
  const Call call = sums(1, Values(214, 1),
                         {{"initial_state", states({1000, 2000, 3000, 4000})},
                          {"cu_seqlens", slot_indices({0, 130, 130, 150, 214})},
                          {"checkpoint_offsets", slot_indices({17, 0, 20, 0})}});
  EXPECT_THAT(result(call, "checkpoint_state"), ElementsAre(1017, 0, 3020, 0));
  EXPECT_THAT(result(call, "final_state"), ElementsAre(1130, 2000, 3020, 4064));
  EXPECT_THAT(result(call.with_option(kCheckpointInterval, "64"), "checkpoints"),
              ElementsAre(1064, 1128, 4064));
  EXPECT_THAT(result(call.with_option(kOutputChunkStates, "true"), "chunk_states"),
              ElementsAre(1000, 1064, 1128, 3000, 4000));
}

TEST(Serving, RoundsAfterEachTokenOnlyIfThatIsDeclared) {
  const Call once =
      sums(1, Values(8, 0.5), {{"initial_state", states({256}).cast(DType::bf16)}}, {{kStateDtype, "bf16"}});
  const Rounding real{.kind = Rounding::Kind::nearest, .precision = once.default_precision()};
  EXPECT_EQ(real.precision, Precision::fp32);
  EXPECT_EQ(once.find_field("final_state")->dtype, DType::bf16);
  EXPECT_EQ(evaluate_chunked(once, real).at("final_state").get(0), 260);
  EXPECT_EQ(evaluate_chunked(once.with_option(kRoundEachToken, "true"), real).at("final_state").get(0), 256);
}

TEST(Serving, LeavesOtherCallsWithoutItsOptions) {
  EXPECT_EQ(sums(1, {1}, {}, {{kStateDtype, "fp32"}, {kOutputTokenStates, "false"}}).options(),
            sums(1, {1}, {}).options());
}

TEST(Serving, SaysWhyIndicesDoNotFit) {
  const Tensor slots = slot_indices({0, 1}), table = slot_indices({0, 1, 2, 3}, {2, 2});
  EXPECT_THAT(serving_refusal({{"state_indices", slots}, {"final_state_indices", slot_indices({1, 2})}}),
              HasSubstr("sequence 1 starts from slot 1, which sequence 0 stores to"));
  EXPECT_THAT(serving_refusal({{"state_indices", slots}, {"final_state_indices", slot_indices({2, 2})}}),
              HasSubstr("slot 2 is stored to twice"));
  EXPECT_THAT(serving_refusal({{"state_indices", slots}, {"final_state_indices", slot_indices({2, 4})}}),
              HasSubstr("final_state_indices[1] is 4"));
  EXPECT_THAT(serving_refusal({{"state_indices", table}, {"num_accepted_tokens", slot_indices({1, 3})}}),
              HasSubstr("num_accepted_tokens[1] is 3"));
  EXPECT_THAT(serving_refusal({{"state_indices", slots}, {"num_accepted_tokens", slots}}),
              HasSubstr("[N, S]"));
  EXPECT_THAT(
      serving_refusal({{"state_indices", slot_indices({0, 1}, {2, 1})}, {"num_accepted_tokens", slots}}),
      HasSubstr("at least 2"));
  EXPECT_THAT(serving_refusal({{"parent_tokens", slot_indices({-1, 0, -1, 1}, {2, 2})}}),
              HasSubstr("parent_tokens[3] is 1"));
  EXPECT_THAT(serving_refusal({{"checkpoint_offsets", slot_indices({3, 0})}}),
              HasSubstr("checkpoint_offsets[0] is 3"));
  EXPECT_THAT(serving_refusal({{"has_initial_state", slot_indices({1})}}),
              HasSubstr("1 entries for 2 sequences"));
}

TEST(Fp8, HoldsTheValuesOfItsFormat) {
  const auto bits = [](DType dtype, double x) {
    return static_cast<int>(Tensor(dtype, {1}, Values{x}).bytes()[0]);
  };
  EXPECT_EQ(bits(DType::fp8_e4m3, 448), 0x7e);
  EXPECT_EQ(bits(DType::fp8_e4m3, -0x1p-9), 0x81);
  EXPECT_EQ(bits(DType::fp8_e4m3, 1.0625), 0x38);  // a tie, to even
  EXPECT_EQ(bits(DType::fp8_e4m3, 500), 0x7f);
  EXPECT_EQ(bits(DType::fp8_e5m2, 57344), 0x7b);
  EXPECT_EQ(bits(DType::fp8_e5m2, 1e6), 0x7c);
  for (const DType dtype : {DType::fp8_e4m3, DType::fp8_e5m2}) {
    for (int code = 0; code < 256; ++code) {
      Tensor tensor(dtype, {1});
      tensor.bytes()[0] = static_cast<std::byte>(code);
      EXPECT_TRUE(std::isnan(tensor.get(0)) || bits(dtype, tensor.get(0)) == code) << code;
    }
  }
}

}  // namespace
}  // namespace fla_verify
