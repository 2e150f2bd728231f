#include "reference/core/evaluate.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Pointwise;

Tensor tensor(Shape shape, const std::vector<double>& values, DType dtype = DType::fp64) {
  return {dtype, std::move(shape), values};
}

// With K = V = 1, q = k = 1 and no gate, the state and the output are running sums of v.
Call running_sum(const std::vector<double>& v, Tensors more) {
  const Shape shape{1, std::ssize(v), 1, 1};
  more["q"] = more["k"] = tensor(shape, std::vector<double>(v.size(), 1));
  more["v"] = tensor(shape, v);
  return {find_operator("simple_gla"), more};
}

class BothForms : public testing::TestWithParam<bool> {
 protected:
  static Tensors evaluate(const Call& call) {
    return GetParam() ? evaluate_chunked(call, {}) : evaluate_oracle(call);
  }
};

TEST_P(BothForms, EmptySequencesPassTheirStatesAndTheTailIsZero) {
  const Tensors results =
      evaluate(running_sum({1, 2, 4}, {{"cu_seqlens", tensor({3}, {0, 0, 2}, DType::int32)},
                                       {"initial_state", tensor({2, 1, 1, 1}, {10, 20})},
                                       {"dfinal_state", tensor({2, 1, 1, 1}, {5, 7})}}));
  EXPECT_THAT(results.at("o").values(), ElementsAre(21, 23, 0));
  EXPECT_THAT(results.at("final_state").values(), ElementsAre(10, 23));
  EXPECT_THAT(results.at("dinitial_state").values(), ElementsAre(5, 7));
  EXPECT_THAT(results.at("dv").values(), ElementsAre(7, 7, 0));
}

TEST_P(BothForms, APoolChangesOnlyInItsLiveSlots) {
  const Tensors results =
      evaluate(running_sum({1, 2, 4}, {{"cu_seqlens", tensor({4}, {0, 1, 2, 3}, DType::int32)},
                                       {"state_indices", tensor({3}, {2, -1, 0}, DType::int32)},
                                       {"initial_state", tensor({4, 1, 1, 1}, {10, 20, 30, 40})}}));
  EXPECT_THAT(results.at("o").values(), ElementsAre(31, 0, 14));
  EXPECT_THAT(results.at("final_state").values(), ElementsAre(14, 20, 31, 40));
}

TEST_P(BothForms, AGateOfMinusInfinityClearsTheState) {
  const Tensor g = tensor({1, 3, 1}, {0, -std::numeric_limits<double>::infinity(), std::log(0.5)});
  EXPECT_THAT(evaluate(running_sum({1, 2, 4}, {{"g", g}})).at("o").values(),
              Pointwise(DoubleNear(1e-12), {1, 2, 5}));
}

TEST_P(BothForms, RawGatesAreActivated) {
  const Call call = running_sum({0}, {{"g", tensor({1, 1, 1}, {0.25})},
                                      {"A_log", tensor({1}, {std::log(3)})},
                                      {"dt_bias", tensor({1}, {0.5})},
                                      {"initial_state", tensor({1, 1, 1, 1}, {1})}});
  EXPECT_NEAR(evaluate(call).at("o").get(0), std::pow(1 + std::exp(0.75), -3), 1e-15);
  EXPECT_NEAR(evaluate(call.with_option("lower_bound", "-2")).at("o").get(0),
              std::exp(-2 / (1 + std::exp(-2.25))), 1e-15);
}

TEST_P(BothForms, ASaturatedGateKeepsItsTinyGradient) {
  const Call call = running_sum({0}, {{"g", tensor({1, 1, 1}, {50})},
                                      {"A_log", tensor({1}, {0})},
                                      {"initial_state", tensor({1, 1, 1, 1}, {1})},
                                      {"do", tensor({1, 1, 1, 1}, {1})}});
  EXPECT_NEAR(evaluate(call.with_option("lower_bound", "-1")).at("dg").get(0) / -std::exp(-51), 1, 1e-12);
}

TEST_P(BothForms, LogitsBecomeSteps) {
  const Tensor one = tensor({1, 1, 1, 1}, {1});
  const Call call(find_operator("delta_rule"),
                  {{"q", one}, {"k", one}, {"v", one}, {"beta", tensor({1, 1, 1}, {std::log(3)})}},
                  {{"beta_is_logit", "true"}});
  EXPECT_NEAR(evaluate(call).at("o").get(0), 0.75, 1e-15);
  EXPECT_NEAR(evaluate(call.with_option("allow_neg_eigval", "true")).at("o").get(0), 1.5, 1e-15);
}

TEST_P(BothForms, RefusesStatesWhoseAxesAreTurned) {
  Operator turned = find_operator("gla");
  for (InputSpec& input : turned.inputs) {
    if (input.role == Role::state) std::swap(input.axes[2], input.axes[3]);
  }
  const Tensor key = tensor({1, 1, 1, 2}, {1, 2}), value = tensor({1, 1, 1, 1}, {3});
  const Call call(turned, {{"q", key}, {"k", key}, {"v", value}, {"initial_state", key}});
  EXPECT_THROW(evaluate(call), InputError);
}

TEST_P(BothForms, RefusesHeadsBeforeTokens) {
  Operator turned = find_operator("gla");
  for (InputSpec& input : turned.inputs) {
    if (input.axes.size() == 4 && input.axes[1] == "T") std::swap(input.axes[1], input.axes[2]);
  }
  const Tensor x = tensor({1, 2, 2, 1}, {1, 2, 3, 4});
  const Call call(turned, {{"q", x}, {"k", x}, {"v", x}});
  EXPECT_THROW(evaluate(call), InputError);
}

INSTANTIATE_TEST_SUITE_P(Evaluate, BothForms, testing::Bool(),
                         [](const auto& info) { return info.param ? "chunked" : "oracle"; });

TEST(Evaluate, ReportsAnIntermediateThatWouldOverflow) {
  double peak = 0;
  const Call call = running_sum({6e4, 6e4, -6e4}, {});
  const Tensors results = evaluate_chunked(call, {Rounding::Kind::nearest, Precision::fp16, 1}, &peak);
  EXPECT_GT(peak, 1.1e5);
  EXPECT_NEAR(results.at("o").get(2), 6e4, 100);
}

}  // namespace
}  // namespace fla_verify
