#include "verify/formats/conventions/gates.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>

#include "reference/tensor/chunk.h"
#include "verify/plugin/strided.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using Column = std::vector<double>;  // one channel of one head, over some tokens

constexpr double kLowestSummedGate = -100;  // clears the state as -inf does, but leaves later sums finite

bool linear(const Convention& convention) { return convention.has("gate=linear"); }
bool summed(const Convention& convention) {
  return convention.has("gate_sum=chunk") || convention.has("gate_sum=sequence");
}
double unit(const Convention& convention) { return convention.has("gate_base=2") ? std::numbers::ln2 : 1; }

// The tokens that one sum runs over. A size that an option gives is the operator's chunk.
int64_t span_of(const Call& call, const Convention& convention) {
  if (convention.has("gate_sum=sequence")) return call.size("T");
  for (const AxisSpec& axis : call.op().sizes) {
    if (!axis.option.empty()) return call.size(axis.name);
  }
  return kUsualChunk;
}

Tensor scaled(const Tensor& tensor, double factor) {
  return map_values(tensor.cast(DType::fp64), [=](double x) { return factor * x; });
}

// Edits the columns of each `span` tokens of each sequence.
Tensor edited(const Call& call, const Tensor& tensor, int64_t span,
              const std::function<void(Column&)>& edit) {
  std::vector<double> values = tensor.values();
  const int64_t width = tensor.size() / std::max<int64_t>(call.size("B") * call.size("T"), 1);
  for (const Sequence& sequence : call.sequences()) {
    for (int64_t begin = sequence.begin; begin < sequence.end; begin += span) {
      Column column(std::min(span, sequence.end - begin));
      for (int64_t channel = 0; channel < width; ++channel) {
        double* first = &values[(sequence.batch * call.size("T") + begin) * width + channel];
        for (size_t t = 0; t < column.size(); ++t) column[t] = first[t * width];
        edit(column);
        for (size_t t = 0; t < column.size(); ++t) first[t * width] = column[t];
      }
    }
  }
  return {DType::fp64, tensor.shape(), values};
}

// Moves gates towards 0, onto a grid so coarse that the sum of them all still has 24 significant bits.
void put_on_grid(Column& gates) {
  for (double& g : gates) g = std::max(g, kLowestSummedGate);
  const double total = -std::reduce(gates.begin(), gates.end());
  if (!std::isnormal(total)) return;
  const double step = std::ldexp(1.0, std::ilogb(total) + 1 - std::numeric_limits<float>::digits);
  for (double& g : gates) g = std::trunc(g / step) * step;
}

void sum_forward(Column& x) { std::partial_sum(x.begin(), x.end(), x.begin()); }
void sum_backward(Column& x) { std::partial_sum(x.rbegin(), x.rend(), x.rbegin()); }
void undo_backward(Column& x) { std::adjacent_difference(x.rbegin(), x.rend(), x.rbegin()); }

// A parallel scan in fp32 may rise by a few roundoffs where the gate is 0.
void undo_forward(Column& x) {
  constexpr double kSlack = 4 * std::numeric_limits<float>::epsilon();
  std::adjacent_difference(x.begin(), x.end(), x.begin(), [](double sum, double before) {
    return sum > before && sum - before <= kSlack * -before ? 0 : sum - before;
  });
}

Tensor along_spans(const Call& call, const Tensor& tensor, const Convention& convention,
                   void (*edit)(Column&)) {
  return summed(convention) ? edited(call, tensor, span_of(call, convention), edit) : tensor;
}

Tensor times_decay(const Tensor& gradient, const Tensor& gate, double power) {
  std::vector<double> values = gradient.values();
  std::ranges::transform(values, gate.values(), values.begin(), [=](double d, double g) {
    return std::isinf(g) && std::isfinite(d) ? 0 : d * std::exp(power * g);
  });
  return {gradient.dtype(), gradient.shape(), values};
}

}  // namespace

const Field* respelled_gate(const Call& call, const Convention& convention) {
  const InputSpec* gate = call.op().find_input(Role::gate);
  if (gate == nullptr || (!gate->raw_when.empty() && call.holds(gate->raw_when))) return nullptr;
  if (summed(convention) && !contains(gate->axes, "T")) return nullptr;
  return linear(convention) || summed(convention) || unit(convention) != 1 ? call.find_field(gate->name)
                                                                           : nullptr;
}

Tensor expressible_gate(const Call& call, const Tensor& gate, const Convention& convention) {
  if (summed(convention)) {
    return scaled(edited(call, scaled(gate, 1 / unit(convention)), call.size("T"), put_on_grid),
                  unit(convention));
  }
  const bool finite = call.op().find_input(Role::gate)->finite;
  const double lowest = std::log(format_of(Precision::fp32).smallest_normal) + 1;
  const Tensor normal = !linear(convention) ? gate : map_values(gate.cast(DType::fp64), [&](double g) {
    return g >= lowest ? g : (finite ? lowest : -std::numeric_limits<double>::infinity());
  });
  return read_gate(call, spell_gate(call, normal, convention), convention);
}

Tensor spell_gate(const Call& call, const Tensor& gate, const Convention& convention) {
  const Tensor spelled = linear(convention)
                             ? map_values(gate.cast(DType::fp64), [](double g) { return std::exp(g); })
                             : along_spans(call, scaled(gate, 1 / unit(convention)), convention, sum_forward);
  return spelled.cast(call.default_precision() == Precision::fp64 ? DType::fp64 : DType::fp32);
}

Tensor read_gate(const Call& call, const Tensor& spelled, const Convention& convention) {
  if (linear(convention)) return map_values(spelled.cast(DType::fp64), [](double a) { return std::log(a); });
  return scaled(along_spans(call, spelled, convention, undo_forward), unit(convention));
}

Tensor spell_gate_gradient(const Call& call, const Tensor& gate, const Tensor& gradient,
                           const Convention& convention) {
  if (linear(convention)) return times_decay(gradient, gate, -1);
  return scaled(along_spans(call, gradient, convention, undo_backward), unit(convention))
      .cast(gradient.dtype());
}

Tensor read_gate_gradient(const Call& call, const Tensor& gate, const Tensor& spelled,
                          const Convention& convention) {
  if (linear(convention)) return times_decay(spelled, gate, 1);
  return scaled(along_spans(call, spelled, convention, sum_backward), 1 / unit(convention))
      .cast(spelled.dtype());
}

}  // namespace fla_verify
