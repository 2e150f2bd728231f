// What must hold for every registered operator, on calls made from its description alone.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "reference/core/evaluate.h"

namespace fla_verify {
namespace {

// Draws calls with every optional input and option present or absent at random.
class CallMaker {
 public:
  CallMaker(const Operator& op, int seed, int64_t longest, int64_t narrowest = 3) : op_(op), random_(seed) {
    const bool packed = seed % 2 == 1 && op.find_input(Role::offsets) != nullptr;
    offsets_ = {0, 0, 1, 1 + static_cast<double>(longest), 6 + static_cast<double>(longest)};
    sizes_ = {{"B", packed ? 1 : 2}, {"T", longest + (packed ? 8 : 0)}, {"N", packed ? 4 : 2}, {"H", 2}};
    sizes_.try_emplace(op.wide_heads, seed % 3 == 0 ? 2 : 4);
    for (const AxisSpec& axis : op.sizes)
      sizes_[axis.name] = axis.choices.empty() ? narrowest + random_() % 9 : axis.choices[0];
    for (const OptionSpec& option : op.options) {
      if (!option.divides.empty()) sizes_[option.divides] = 2 * std::stoll(option.samples[0]);
    }
    if (packed) tensors_["cu_seqlens"] = Tensor(DType::int32, {5}, offsets_);
  }

  Call make() {
    for (const InputSpec& input : op_.inputs) add_input(input);
    for (const OptionSpec& option : op_.options) {
      if (option.serving || option.samples.empty() || coin() || !met(option.needs)) continue;
      options_[option.name] = option.samples[random_() % option.samples.size()];
    }
    Call call(op_, tensors_, options_);
    if (op_.derive != nullptr) {
      call = call.with(op_.derive(
          call, [this](auto /*label*/, Role role, const Shape& shape) { return draw(role, shape); }));
    }
    Tensors cotangents;
    for (const Field& output : call.results()) {
      if (!op_.has_backward || (!cotangents.empty() && coin())) continue;
      cotangents["d" + output.name] = draw(Role::plain, output.shape);
    }
    if (cotangents.size() > 1 && coin()) cotangents.erase("d" + call.results()[0].name);
    return call.with(cotangents);
  }

  Tensor draw(Role role, const Shape& shape) {
    std::vector<double> values(element_count(shape));
    for (double& x : values) {
      x = std::normal_distribution()(random_);
      if (role == Role::gate || role == Role::gate_sum) x = -0.1 * std::abs(x);
      if (role == Role::step) x = 2 / (1 + std::exp(x));
      if (role == Role::positive) x = std::exp(x);
    }
    for (auto row = values.begin(); role == Role::written_key && row != values.end(); row += shape.back()) {
      const double norm = std::sqrt(std::inner_product(row, row + shape.back(), row, 0.0));
      std::for_each(row, row + shape.back(), [norm](double& x) { x /= norm; });
    }
    return {DType::fp64, shape, values};
  }

 private:
  bool coin() { return random_() % 2 == 0; }

  bool met(const std::vector<Condition>& needs) const {
    return std::ranges::all_of(
        needs, [&](const Condition& c) { return tensors_.contains(c) || options_.contains(c); });
  }

  void add_input(const InputSpec& input) {
    if (input.is_index() || !met(input.needs)) return;
    if (input.presence != Presence::required && coin() && coin()) return;
    if (input.role == Role::gate_rate && coin()) return;
    Shape shape;
    for (const std::string& axis : input.axes) shape.push_back(sizes_.at(axis));
    if (!input.channel_axis.empty() && coin()) shape.push_back(sizes_.at(input.channel_axis));
    tensors_[input.name] = draw(input.role, shape);
  }

  const Operator& op_;
  std::mt19937 random_;
  std::vector<double> offsets_;
  std::map<std::string, int64_t> sizes_;
  Tensors tensors_;
  Options options_;
};

// <a, b>, and the size of its terms.
std::pair<double, double> inner(const Tensor& a, const Tensor& b) {
  const std::vector<double> x = a.values(), y = b.values();
  double sum = 0, size = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    sum += x[i] * y[i];
    size += std::abs(x[i] * y[i]);
  }
  return {sum, size};
}

double rms(const Tensor& x) { return std::sqrt(inner(x, x).first / static_cast<double>(x.size())); }

double rms_difference(const Tensor& a, const Tensor& b) {
  std::vector<double> x = a.values();
  std::ranges::transform(x, b.values(), x.begin(), std::minus());
  return rms(Tensor(DType::fp64, a.shape(), x));
}

void expect_close(const Tensors& got, const Tensors& want, double tolerance) {
  for (const auto& [name, tensor] : want) {
    EXPECT_LE(rms_difference(got.at(name), tensor), tolerance * std::max(rms(tensor), 1.0)) << name;
  }
}

class EveryOperator : public testing::TestWithParam<const Operator*> {
 protected:
  void SetUp() override { omp_set_num_threads(1); }
};

TEST_P(EveryOperator, KeepsTheRulesOfASpec) { EXPECT_NO_THROW(check_spec(*GetParam())); }

TEST_P(EveryOperator, BackwardIsTheDerivativeOfForward) {
  for (int seed = 0; seed < 16 && GetParam()->has_backward; ++seed) {
    CallMaker maker(*GetParam(), seed, 37);
    const Call call = maker.make();
    const Tensors results = evaluate_oracle(call);
    for (const Field& field : call.results()) {
      if (field.kind != Field::Kind::gradient) continue;
      const Tensor direction = maker.draw(Role::plain, field.shape);
      auto [difference, size] = inner(results.at(field.name), direction);
      for (const auto& [output, derivative] :
           directional_derivative(call, {{field.input->name, direction}})) {
        if (call.find("d" + output) == nullptr) continue;
        const auto [sum, terms] = inner(call.tensor("d" + output), derivative);
        difference -= sum;
        size += terms;
      }
      EXPECT_LE(std::abs(difference), 1e-12 * size) << field.name << ", seed " << seed;
    }
  }
}

TEST_P(EveryOperator, ChunkedFormWithoutRoundingEqualsTheOracle) {
  const std::vector<std::pair<int, int>> grids = {{64, 0}, {16, 5}, {128, 77}, {4, 0}};
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const Call call = CallMaker(*GetParam(), seed, seed < 2 ? 330 : 70).make();
    const auto [chunk, phase] = grids[seed % grids.size()];
    expect_close(evaluate_chunked(call, {.chunk = chunk, .phase = phase}), evaluate_oracle(call), 1e-11);
  }
}

TEST_P(EveryOperator, ChunkedFormSurvivesSteepAndInfiniteGates) {
  const InputSpec* gate = GetParam()->find_input(Role::gate);
  for (int seed = 0; seed < 8 && gate != nullptr; ++seed) {
    SCOPED_TRACE(seed);
    Call call = CallMaker(*GetParam(), seed, 70).make();
    if (!call.holds(gate->name) || (!gate->raw_when.empty() && call.holds(gate->raw_when))) continue;
    Tensor g = call.tensor(gate->name).clone();
    for (int64_t i = 0; i < g.size(); i += 7) g.set(i, -40);
    for (int64_t i = 3; i < g.size() && !gate->finite; i += 97)
      g.set(i, -std::numeric_limits<double>::infinity());
    call = call.with({{gate->name, g}});
    const Tensors exact = evaluate_oracle(call);
    expect_close(evaluate_chunked(call, {}), exact, 1e-10);
    expect_close(evaluate_chunked(call, {Rounding::Kind::nearest, Precision::fp16}), exact, 0.05);
  }
}

TEST_P(EveryOperator, RoundingMovesResultsByAboutItsPrecision) {
  const Call call = CallMaker(*GetParam(), 2, 70).make();
  const Tensors exact = evaluate_oracle(call);
  const std::string& output = call.results()[0].name;
  for (const auto kind : {Rounding::Kind::nearest, Rounding::Kind::keyed, Rounding::Kind::independent}) {
    for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::tf32, Precision::fp32}) {
      const double u = format_of(precision).unit_roundoff;
      const Tensors noisy = evaluate_chunked(call, {kind, precision, 16, 3, 1});
      expect_close(noisy, exact, 300 * u);
      EXPECT_GT(rms_difference(noisy.at(output), exact.at(output)), 0.05 * u * rms(exact.at(output)));
    }
  }
}

TEST_P(EveryOperator, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Call call = CallMaker(*GetParam(), 1, 70).make();
  const Rounding noise{Rounding::Kind::independent, Precision::bf16, 16, 0, 5};
  const Tensors oracle = evaluate_oracle(call), chunked = evaluate_chunked(call, noise);
  omp_set_num_threads(3);
  for (const auto& [name, tensor] : evaluate_oracle(call))
    EXPECT_TRUE(tensor.identical(oracle.at(name))) << name;
  for (const auto& [name, tensor] : evaluate_chunked(call, noise)) {
    EXPECT_TRUE(tensor.identical(chunked.at(name))) << name;
  }
}

TEST(Registry, AnOperatorRunsInsideAParallelRegion) {
  const Call call = CallMaker(find_operator("gated_oja_rule"), 1, 70).make();
  const Tensors alone = evaluate_oracle(call);
  std::vector<Tensors> nested(2);
#pragma omp parallel for num_threads(2)
  for (Tensors& results : nested) results = evaluate_oracle(call);
  for (const auto& [name, tensor] : alone) {
    EXPECT_TRUE(tensor.identical(nested[0].at(name)) && tensor.identical(nested[1].at(name))) << name;
  }
}

// Eigen and the tape multiply large matrices by other code than small ones.
TEST(Registry, WideRecurrencesAgreeWithTheirChunkedForms) {
  for (const char* name : {"gated_oja_rule", "kda"}) {
    const Call call = CallMaker(find_operator(name), 0, 20, 60).make();
    expect_close(evaluate_chunked(call, {}), evaluate_oracle(call), 1e-11);
  }
}

INSTANTIATE_TEST_SUITE_P(Registry, EveryOperator, testing::ValuesIn(operators()),
                         [](const auto& info) { return info.param->name; });

}  // namespace
}  // namespace fla_verify
