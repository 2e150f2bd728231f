
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "verify/formats/files/binding_steps.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

bool is_wider(const Tensor& tensor, DType narrow) {
  return is_floating(tensor.dtype()) && size_of(tensor.dtype()) > size_of(narrow);
}

bool fits(const Tensor& tensor, DType narrow) {
  const auto exact = [&](double x) { return std::isnan(x) || round_to(precision_of(narrow), x) == x; };
  return tensor.dtype() == narrow ||
         (is_wider(tensor, narrow) && std::ranges::all_of(tensor.values(), exact));
}

// Small integers fit any type; values that were rounded to one use its last bit about half of the time.
bool uses_last_bit(const Tensor& tensor, DType narrow) {
  const int bits = format_of(precision_of(narrow)).mantissa_bits;
  const auto odd = [&](double x) {
    int exponent = 0;
    return std::abs(std::fmod(std::ldexp(std::frexp(x, &exponent), bits + 1), 2)) == 1;
  };
  return std::ranges::count_if(tensor.values(), odd) >= 16;
}

// The inputs of the main type decide, with the outputs that have an input's type.
bool is_witness(const Operator& op, const std::string& name) {
  const OutputSpec* output = op.find_output(name);
  const InputSpec* input = op.find_input(output != nullptr ? output->type : name);
  return input != nullptr && input->type == "dtype";
}

bool shows_type(const Bound& bound, DType narrow, bool needs_output) {
  bool widened = false, rounded = false, has_output = false;
  for (const auto& [name, tensor] : bound.contents.tensors) {
    if (!is_witness(*bound.op, name)) continue;
    const bool output = bound.op->find_output(name) != nullptr;
    if (!fits(tensor, narrow)) return false;
    widened |= !output && is_wider(tensor, narrow);
    rounded = rounded || (is_wider(tensor, narrow) && uses_last_bit(tensor, narrow));
    has_output |= output;
  }
  return widened && rounded && (has_output || !needs_output);
}

void narrow_to(Bound& bound, DType narrow) {
  const DType stored = bound.contents.tensors.at(bound.op->inputs.front().name).dtype();
  std::vector<std::string> names;
  for (auto& [name, tensor] : bound.contents.tensors) {
    if (!is_wider(tensor, narrow)) continue;
    if (is_witness(*bound.op, name) || (fits(tensor, narrow) && uses_last_bit(tensor, narrow))) {
      tensor = tensor.cast(narrow);
      names.push_back(name);
    } else if (fits(tensor, DType::fp32)) {
      tensor = tensor.cast(DType::fp32);  // as gates and states usually are
    }
  }
  const bool doubles = stored == DType::fp64;
  bound.notes.push_back(fmt::format(
      "{} are {} that hold only {} values, and are read as such; --precision {} says otherwise",
      quoted_list(names), doubles ? "float64" : "float32", name_of(narrow), doubles ? "fp64" : "fp32"));
}

}  // namespace

void restore_types(Bound& bound, bool needs_output) {
  const auto stated = bound.contents.metadata.find("precision");
  const Precision coarsest = stated == bound.contents.metadata.end()
                                 ? Precision::bf16
                                 : parse_precision(stated->second).value_or(Precision::fp64);
  for (const DType narrow : {DType::bf16, DType::fp16, DType::fp32}) {
    if (precision_of(narrow) <= coarsest && shows_type(bound, narrow, needs_output))
      return narrow_to(bound, narrow);
  }
}

void unify_types(Bound& bound) {
  std::set<DType> inputs;
  Precision coarsest = Precision::fp64;
  std::string narrowest;
  for (const auto& [name, tensor] : bound.contents.tensors) {
    if (!is_witness(*bound.op, name) || !is_floating(tensor.dtype())) continue;
    if (bound.op->find_input(name) != nullptr) inputs.insert(tensor.dtype());
    if (precision_of(tensor.dtype()) > coarsest) coarsest = precision_of(tensor.dtype()), narrowest = name;
  }
  if (inputs.empty() || (inputs.size() == 1 && precision_of(*inputs.begin()) == coarsest)) return;
  const DType common = inputs.size() == 1             ? *inputs.begin()
                       : inputs.contains(DType::fp64) ? DType::fp64
                                                      : DType::fp32;
  for (auto& [name, tensor] : bound.contents.tensors) {
    if (is_witness(*bound.op, name) && bound.op->find_input(name) != nullptr && is_floating(tensor.dtype()))
      tensor = tensor.cast(common);
  }
  if (!bound.contents.metadata.try_emplace("precision", name_of(coarsest)).second) return;
  bound.notes.push_back(
      fmt::format("{0} is {1} beside wider inputs, as under autocast, so the kernel may round to {1}; "
                  "--precision says otherwise",
                  narrowest, name_of(coarsest)));
}

}  // namespace fla_verify
