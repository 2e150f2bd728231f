// Hands a call to its operator's evaluator, and checks what goes in and what comes back.
#include "reference/core/evaluate.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "reference/core/serving_evaluator.h"
#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

// A C++ function under test may pass on a call that was spelled in another convention. A square state is
// taken as it comes.
void check_axis_order(const Call& call, const Operator& registered, const Field& field) {
  const std::vector<std::string>& own = field.input != nullptr
                                            ? registered.find_input(field.input->name)->axes
                                            : registered.find_output(field.output->name)->axes;
  const auto alike = [&](const std::string& a, const std::string& b) {
    return a == b || (!field.per_token() && call.size(a) == call.size(b));
  };
  if (std::equal(own.begin(), own.end(), field.axes.begin(), alike)) return;
  throw InputError(
      fmt::format("{}: {} has the axes [{}]", call.op().name, field.name, fmt::join(field.axes, ", ")),
      fmt::format("the definition takes [{}]", fmt::join(own, ", ")),
      "transpose the tensors, and make a new Call of find_operator()");
}

const Evaluator& evaluator_of(const Call& call) {
  for (const Operator* registered : operators()) {
    if (registered == &call.op() || registered->name != call.op().name) continue;
    for (const Field& field : call.arguments()) check_axis_order(call, *registered, field);
    for (const Field& field : call.results()) check_axis_order(call, *registered, field);
  }
  return *call.op().evaluator;
}

Tensors checked(const Call& call, const Tensors& given) {
  Tensors results;
  for (const Field& field : call.results()) {
    const auto found = given.find(field.name);
    if (found == given.end() || found->second.shape() != field.shape ||
        found->second.dtype() != DType::fp64) {
      throw InputError(
          fmt::format("the evaluator of {} gave no {}, or one of another shape or type", call.op().name,
                      field.name),
          fmt::format("by the spec it is [{}] = {}", fmt::join(field.axes, ", "), to_string(field.shape)),
          "return each of call.results(), in fp64");
    }
    results.insert(*found);
  }
  return results;
}

}  // namespace

Tensors evaluate_oracle(const Call& call) {
  const Evaluator& evaluator = evaluator_of(call);
  return checked(call, call.serving() ? evaluate_serving(call, nullptr) : evaluator.exact(call));
}

std::vector<Tensors> evaluate_runs(const Call& call, std::span<const Rounding> runs, double* peak) {
  if (std::ranges::any_of(runs,
                          [](const Rounding& run) { return run.phase < 0 || run.phase >= run.chunk; })) {
    throw std::invalid_argument("evaluate_chunked needs 0 <= phase < chunk");
  }
  if (peak != nullptr) *peak = 0;
  const Evaluator& evaluator = evaluator_of(call);
  std::vector<Tensors> answers;
  if (call.serving()) {
    for (const Rounding& run : runs) answers.push_back(evaluate_serving(call, &run, peak));
  } else {
    answers = evaluator.rounded(call, runs, peak);
  }
  answers.resize(runs.size());
  for (Tensors& answer : answers) answer = checked(call, answer);
  return answers;
}

Tensors evaluate_chunked(const Call& call, const Rounding& rounding, double* peak) {
  return evaluate_runs(call, std::span(&rounding, 1), peak).front();
}

Tensors directional_derivative(const Call& call, const Tensors& direction) {
  for (const auto& [name, tensor] : direction) {
    if (call.tensor(name).shape() != tensor.shape()) {
      throw std::invalid_argument("the direction for " + name + " does not have that input's shape");
    }
  }
  if (call.serving()) return {};
  return evaluator_of(call).derivative(call.forward_only(), direction);
}

}  // namespace fla_verify
