#include "reference/core/call.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "reference/core/domain.h"
#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

Tensor indices(const std::vector<double>& values) { return {DType::int32, {std::ssize(values)}, values}; }

Call delta_call(const Tensors& changes = {}, const Options& options = {}) {
  Tensors tensors = changes;
  tensors.insert({{"q", Tensor(DType::bf16, {1, 8, 2, 4})},
                  {"k", Tensor(DType::bf16, {1, 8, 2, 4})},
                  {"v", Tensor(DType::bf16, {1, 8, 4, 3})}});
  return {find_operator("gated_delta_rule"), tensors, options};
}

std::string refusal(const Tensors& changes, const Options& options = {}) {
  try {
    delta_call(changes, options);
  } catch (const InputError& error) {
    EXPECT_THAT(error.what(), AllOf(HasSubstr("cause: "), HasSubstr("fix: ")));
    return error.what();
  }
  return "accepted";
}

TEST(Call, DerivesResultsAndDefaults) {
  const Call call = delta_call({{"do", Tensor(DType::bf16, {1, 8, 4, 3})}});
  EXPECT_EQ(call.number("scale"), 0.5);
  EXPECT_EQ(call.group_size(), 2);
  EXPECT_EQ(call.default_precision(), Precision::bf16);
  EXPECT_EQ(call.find_field("final_state")->shape, Shape({1, 4, 4, 3}));
  EXPECT_EQ(call.find_field("dk")->shape, Shape({1, 8, 2, 4}));
  EXPECT_EQ(call.forward_only().find_field("dk"), nullptr);
  EXPECT_EQ(call.group(1).tensor("v").shape(), Shape({1, 8, 2, 3}));
}

TEST(Call, NamesWrongShapesAndTypes) {
  EXPECT_THAT(refusal({{"q", Tensor(DType::bf16, {8, 2, 4})}}), HasSubstr("q has rank 3"));
  EXPECT_THAT(refusal({{"q", Tensor(DType::int32, {1, 8, 2, 4})}}), HasSubstr("q has dtype int32"));
  EXPECT_THAT(refusal({{"k", Tensor(DType::fp16, {1, 8, 2, 4})}}),
              HasSubstr("k has dtype fp16, but q has bf16"));
  EXPECT_THAT(refusal({{"k", Tensor(DType::bf16, {1, 7, 2, 4})}}), HasSubstr("so T is 7; but q has shape"));
  EXPECT_THAT(refusal({{"v", Tensor(DType::bf16, {1, 8, 3, 3})}}), HasSubstr("no multiple of the 2 heads"));
  EXPECT_THAT(refusal({{"do", Tensor(DType::bf16, {1, 8, 4, 4})}}), HasSubstr("cotangent of o"));
  EXPECT_THAT(refusal({{"initial_state", Tensor(DType::fp32, {2, 4, 4, 3})}}), HasSubstr("for 1 sequences"));
  EXPECT_THAT(refusal({{"betta", Tensor(DType::fp32, {1, 8, 4})}}), HasSubstr("did you mean 'beta'?"));
}

TEST(Call, NamesBrokenOffsets) {
  EXPECT_THAT(refusal({{"cu_seqlens", indices({1, 8})}}), HasSubstr("offsets start at 0"));
  EXPECT_THAT(refusal({{"cu_seqlens", indices({0, 5, 3})}}), HasSubstr("cu_seqlens[2] is 3"));
  EXPECT_THAT(refusal({{"cu_seqlens", indices({0, 9})}}), HasSubstr("only 8 tokens"));
  EXPECT_THAT(refusal({{"cu_seqlens", indices({0})}}), HasSubstr("N + 1 offsets"));
  EXPECT_EQ(delta_call({{"cu_seqlens", indices({0, 0, 5})}}).sequences().size(), 2);
}

TEST(Call, NamesBrokenSlots) {
  const Tensor pool(DType::fp32, {3, 4, 4, 3}), offsets = indices({0, 2, 8});
  const auto with_slots = [&](const std::vector<double>& slots) {
    return refusal({{"initial_state", pool}, {"cu_seqlens", offsets}, {"state_indices", indices(slots)}});
  };
  EXPECT_THAT(with_slots({1, 1}), HasSubstr("state_indices[1] is 1"));
  EXPECT_THAT(with_slots({3, 0}), HasSubstr("state_indices[0] is 3"));
  EXPECT_EQ(with_slots({-1, 2}), "accepted");
}

TEST(Call, ChecksOptions) {
  EXPECT_THAT(refusal({}, {{"scale", "big"}}), HasSubstr("a finite number"));
  EXPECT_THAT(refusal({}, {{"lower_bound", "-5"}}), HasSubstr("lower_bound needs A_log"));
  EXPECT_TRUE(delta_call({}, {{"use_q_l2norm", " True "}}).holds("use_q_l2norm"));
}

TEST(Domain, RecognisesDecaysGivenForGates) {
  const Tensor decays(DType::fp32, {1, 8, 4}, std::vector<double>(32, 0.5));
  EXPECT_THAT(domain_error(delta_call({{"g", decays}}))->what(),
              HasSubstr("look like the decays themselves"));
}

TEST(Domain, IgnoresTokensOfNoSequence) {
  Tensor g(DType::fp32, {1, 8, 4});
  g.set(6 * 4 + 2, std::nan(""));
  EXPECT_THAT(domain_error(delta_call({{"g", g}}))->what(), HasSubstr("g[batch=0, token=6, head=2] is nan"));
  EXPECT_FALSE(domain_error(delta_call({{"g", g}, {"cu_seqlens", indices({0, 6})}})));
}

}  // namespace
}  // namespace fla_verify
