#include "verify/gradcheck/derivatives.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/core/evaluate.h"
#include "verify/cases/random.h"
#include "verify/judge/tolerance/rows.h"

namespace fla_verify {
namespace {

constexpr int kDirections = 2;
constexpr double kComplexStepLimit = 1e-10;
constexpr double kStep = 1e-5, kDifferenceLimit = 1e-5;

// Rounded steps are whole numbers of units in the last place. No ratio of small ones comes near this one.
constexpr double kCoarseStep = (1 + std::numbers::phi) * kStep;

// A derivative far below its output is lost in that output's rounding, so this share of the output's size
// joins every denominator.
constexpr double kOutputShare = 1e-3;

// Sums a_i b_i, and keeps the terms' size, over the elements that belong to a sequence.
struct Products {
  void add(const Call& call, const Field& field, const Tensor& a, const Tensor& b) {
    tolerance::Rows(call, field).for_each(a, b, [&](int64_t, tolerance::Values x, tolerance::Values y) {
      for (std::size_t i = 0; i < x.size(); ++i) {
        sum += x[i] * y[i];
        squares += (x[i] * y[i]) * (x[i] * y[i]);
      }
    });
  }

  double size() const { return std::sqrt(squares); }

  double sum = 0, squares = 0;
};

Products against_cotangents(const Call& call, const Tensors& outputs) {
  Products products;
  for (const auto& [name, output] : outputs) {
    const Field* field = call.find_field("d" + name);
    if (field != nullptr && field->kind == Field::Kind::cotangent) {
      products.add(call, *field, call.tensor(field->name), output);
    }
  }
  return products;
}

// A relative direction scales each element, so that a real step keeps a gate's sign and a tiny row's size.
Tensor direction_for(const Call& call, const Field& input, int index, bool relative) {
  const RandomKey key = RandomKey(index).at(input.name);
  std::vector<double> values = call.tensor(input.name).values();
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = std::isfinite(values[i]) ? key.at(i).normal() * (relative ? values[i] : 1) : 0;
  }
  return {DType::fp64, input.shape, values};
}

// a x + b y
Tensor combine(double a, const Tensor& x, double b, const Tensor& y) {
  std::vector<double> values = x.values();
  for (int64_t i = 0; i < x.size(); ++i) values[i] = a * values[i] + b * y.get(i);
  return {DType::fp64, x.shape(), values};
}

std::optional<Tensors> central_difference(const Call& call, const Forward& forward, const std::string& input,
                                          const Tensor& direction, double step) {
  const auto moved = [&](double by) {
    return forward(call.with({{input, combine(1, call.tensor(input), by, direction)}}));
  };
  std::optional<Tensors> ahead = moved(step);
  const std::optional<Tensors> behind = moved(-step);
  if (!ahead || !behind) return std::nullopt;
  for (auto& [name, output] : *ahead) output = combine(0.5 / step, output, -0.5 / step, behind->at(name));
  return ahead;
}

Call in_float64(const Call& call) {
  Tensors tensors = call.tensors();
  for (auto& [name, tensor] : tensors)
    tensor = is_floating(tensor.dtype()) ? tensor.cast(DType::fp64) : tensor;
  return call.with(tensors);
}

}  // namespace

Probes probe_oracle(const Call& call) {
  const Call forward = call.forward_only();
  Probes probes{.outputs = evaluate_oracle(forward), .limit = kComplexStepLimit};
  for (const Field& input : forward.arguments()) {
    for (int index = 0; index < kDirections && is_floating(input.dtype); ++index) {
      const Tensor direction = direction_for(forward, input, index, /*relative=*/false);
      const Tensors derivatives = directional_derivative(forward, {{input.name, direction}});
      if (derivatives.empty())
        return probe_by_differences(in_float64(call), evaluate_oracle).value_or(Probes());
      probes.by_input[input.name].push_back({direction, derivatives});
    }
  }
  return probes;
}

std::optional<Probes> probe_by_differences(const Call& call, const Forward& forward) {
  const Call inputs = call.forward_only();
  std::optional<Tensors> outputs = forward(inputs);
  if (!outputs) return std::nullopt;
  Probes probes{.outputs = std::move(*outputs), .limit = kDifferenceLimit};
  const double floor = kOutputShare * against_cotangents(call, probes.outputs).size();

  for (const Field& input : inputs.arguments()) {
    for (int index = 0; index < kDirections && is_floating(input.dtype); ++index) {
      const Tensor direction = direction_for(inputs, input, index, /*relative=*/true);
      const auto fine = central_difference(inputs, forward, input.name, direction, kStep);
      std::optional<Tensors> gap = central_difference(inputs, forward, input.name, direction, kCoarseStep);
      if (!fine || !gap) return std::nullopt;

      // Term by term, since in a sum the rounding errors can cancel.
      for (auto& [name, output] : *gap) output = combine(1, output, -1, fine->at(name));
      const double size = against_cotangents(call, *fine).size();
      if (!(against_cotangents(call, *gap).size() <= kDifferenceLimit / 10 * (size + floor)))
        return std::nullopt;
      if (size > 0) probes.by_input[input.name].push_back({direction, *fine});  // else perhaps rounded away
    }
  }
  return probes;
}

double mismatch(const Call& call, const Probes& probes, const std::string& input, const Tensor& gradient) {
  const double floor = kOutputShare * against_cotangents(call, probes.outputs).size();
  double worst = 0;
  for (const Probe& probe : probes.by_input.at(input)) {
    const Products forward = against_cotangents(call, probe.derivatives);
    Products backward;
    backward.add(call, *call.find_field(input), gradient, probe.direction);
    const double gap = std::abs(forward.sum - backward.sum);
    const double relative = gap == 0 ? 0 : gap / (forward.size() + backward.size() + floor);
    if (std::isnan(relative)) return relative;
    worst = std::max(worst, relative);
  }
  return worst;
}

}  // namespace fla_verify
