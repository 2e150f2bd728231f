// Makes a case's tensors. An element depends on the seed, its tensor and its coordinates (sequence, head,
// token within the sequence, channel), so a shorter or repacked case keeps the longer one's values.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/tensor/error.h"
#include "verify/cases/case.h"
#include "verify/cases/channel_scales.h"
#include "verify/cases/distinct.h"
#include "verify/cases/regimes.h"
#include "verify/cases/serving.h"

namespace fla_verify {
namespace {

using RowFiller = std::function<void(const Row& row, std::span<double> values)>;
using Value = double (*)(const Row& row, int64_t channel);

constexpr double kLowestFiniteGate = -100;

RowFiller elementwise(Value value) {
  return [value](const Row& row, std::span<double> values) {
    for (size_t c = 0; c < values.size(); ++c) values[c] = value(row, static_cast<int64_t>(c));
  };
}

double squared_length(std::span<const double> values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
}

// As long as 1 as the type allows, but no longer: with beta = 2, a longer key makes the recurrence diverge.
void make_unit(std::span<double> values, Precision precision) {
  const double length = std::sqrt(squared_length(values));
  if (length == 0) return;
  for (double& x : values) x = round_to(precision, x / length);
  const double step = 2 * format_of(precision).unit_roundoff;
  double excess = squared_length(values) - 1;
  for (size_t c = 0; excess > 0 && c < values.size(); ++c) {
    const double shorter = round_to(precision, values[c] * (1 - step));
    excess -= values[c] * values[c] - shorter * shorter;
    values[c] = shorter;
  }
}

RowFiller scaled(RowFiller filler, ChannelScales scales) {
  return [filler = std::move(filler), scales = std::move(scales)](const Row& row, std::span<double> values) {
    filler(row, values);
    scales.apply(row, values);
  };
}

// Gives written keys their unit length, and keeps an fp8 state finite.
RowFiller in_domain(RowFiller filler, Role role, DType dtype) {
  if (is_fp8(dtype)) {
    return [filler = std::move(filler), most = format_of(precision_of(dtype)).largest](
               const Row& row, std::span<double> values) {
      filler(row, values);
      for (double& x : values) x = std::clamp(x, -most, most);
    };
  }
  if (role != Role::written_key) return filler;
  return [filler = std::move(filler), dtype](const Row& row, std::span<double> values) {
    filler(row, values);
    make_unit(values, precision_of(dtype));
  };
}

class Builder {
 public:
  explicit Builder(const Case& c) : case_(c), root_(c.seed()), lengths_(c.lengths()) {
    const int64_t tail = c.size("T") - std::accumulate(lengths_.begin(), lengths_.end(), int64_t{0});
    sequences_ = std::ssize(lengths_);
    if (c.packed() && tail > 0) lengths_.push_back(tail);  // filled like one more sequence
  }

  Tensor input(const InputSpec& spec) const {
    const DType dtype = case_.dtype_of(spec);
    if (spec.role == Role::offsets) return offsets(dtype);
    if (spec.is_index()) return build_indices(case_, spec);
    const std::vector<std::string> axes = case_.axes_of(spec);
    const Shape shape = case_.shape_of(axes);
    if (spec.role == Role::derived) return {dtype, shape};
    const bool raw = !spec.raw_when.empty() && case_.holds(spec.raw_when);
    const RowFiller rows = scaled(raw ? raw_filler(spec.role) : filler(spec.role, spec.finite),
                                  ChannelScales::of_input(case_, spec));
    return fill({.name = spec.name, .axes = axes, .shape = shape, .dtype = dtype},
                raw ? rows : in_domain(rows, spec.role, dtype));
  }

  Tensor cotangent(const Field& output) const {
    const bool ordinary = case_.is_default("cotangent");
    return fill(
        {.name = "d" + output.name, .axes = output.axes, .shape = output.shape, .dtype = output.dtype},
        scaled(elementwise(ordinary && integers() ? regime("values") : regime("cotangent")),
               ChannelScales::of_cotangent(case_, *output.output)));
  }

  Tensor draw(std::string_view label, Role role, const Shape& shape) const {
    const Field field{
        .name = std::string(label), .axes = {"B", "T", "H"}, .shape = shape, .dtype = DType::fp64};
    if (label == "unread") return fill(field, elementwise(regime("unread")));
    const RowFiller rows = scaled(filler(role, true), ChannelScales::of_draw(case_, role));
    return fill(field, in_domain(rows, role, DType::fp64));
  }

 private:
  Value regime(std::string_view name) const {
    const RegimeKey& key = regime_key(name);
    const std::string chosen = case_.text(name);
    return (chosen.empty() ? key.regimes.front() : key.find(chosen)).value;
  }

  bool integers() const { return case_.text("values") == "integers"; }

  bool saturated() const { return case_.text("gate") == "saturated"; }

  // Keys take their direction from `keys` and their size from `values`.
  RowFiller sized_keys() const {
    if (case_.is_default("keys")) return elementwise(regime("values"));
    if (integers() || case_.is_default("values")) return elementwise(regime("keys"));
    return [size = elementwise(regime("values")), direction = regime("keys")](const Row& row,
                                                                              std::span<double> values) {
      size(row, values);
      const double factor = std::sqrt(squared_length(values) / static_cast<double>(values.size()));
      for (size_t c = 0; c < values.size(); ++c) values[c] = factor * direction(row, static_cast<int64_t>(c));
    };
  }

  // For an input that the operator activates or normalises itself.
  RowFiller raw_filler(Role role) const {
    if (role == Role::written_key || role == Role::key) return sized_keys();
    if (role != Role::gate && role != Role::step) return elementwise(regime("values"));
    if (saturated()) {
      return elementwise(
          [](const Row& row, int64_t c) { return 100 * saturation(row) + 2 * row.own.at(c).normal(); });
    }
    return elementwise([](const Row& row, int64_t c) { return 2 * row.own.at(c).normal(); });
  }

  RowFiller filler(Role role, bool finite) const {
    switch (role) {
      case Role::query:
      case Role::value:
        return elementwise(regime("values"));
      case Role::key:
        return sized_keys();
      case Role::written_key:
        return elementwise(regime("keys"));
      case Role::gate:
        return gates(finite, false);
      case Role::gate_sum:
        return gates(true, true);
      case Role::gate_rate:
        if (saturated())  // so low that a state survives a raw gate of 100
          return elementwise(
              [](const Row& row, int64_t) { return portable::log(row.head.uniform(0.005, 0.05)); });
        return elementwise([](const Row& row, int64_t) { return portable::log(row.head.uniform(0.1, 16)); });
      case Role::gate_bias:
        return gate_biases();
      case Role::step:
        return elementwise(regime("beta"));
      case Role::state:
        return elementwise(case_.is_default("state") && integers() ? regime("values") : regime("state"));
      case Role::positive:
        return elementwise([](const Row& row, int64_t c) { return portable::exp(row.own.at(c).normal()); });
      default:
        return elementwise([](const Row& row, int64_t c) { return row.own.at(c).normal(); });
    }
  }

  // A running sum relies on fill() visiting one head's tokens in order, with the previous row still there.
  RowFiller gates(bool finite, bool summed) const {
    return [value = regime("gate"), finite, summed](const Row& row, std::span<double> values) {
      for (size_t c = 0; c < values.size(); ++c) {
        const double gate = value(row, static_cast<int64_t>(c));
        values[c] =
            (summed && row.token > 0 ? values[c] : 0) + (finite ? std::max(gate, kLowestFiniteGate) : gate);
      }
    };
  }

  // The regime of a raw gate is set through its bias.
  RowFiller gate_biases() const {
    if (case_.text("gate") == "steep" || case_.text("gate") == "qwen") {
      return elementwise([](const Row&, int64_t) { return 1.0; });
    }
    return elementwise([](const Row& row, int64_t c) { return row.head.at(c).uniform(-7, -2.3); });
  }

  // A row is one token of a head, or the last axis of a state or a weight.
  Tensor fill(const Field& field, const RowFiller& filler) const {
    const bool tokens = field.per_token();
    const int64_t heads = field.heads(), elements = element_count(field.sizes());
    const int64_t width = tokens || field.sizes().empty() ? elements : field.shape.back();
    const std::vector<int64_t> lengths = tokens ? lengths_ : std::vector(field.positions(), elements / width);
    std::vector<int64_t> starts(lengths.size());
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), int64_t{0});

    Tensor tensor(field.dtype, field.shape);
    const RandomKey key = root_.at(field.name);
    const int64_t distinct = distinct_of(case_), group = std::max<int64_t>(heads / case_.size("H"), 1);
#pragma omp parallel for schedule(dynamic) if (tensor.size() > 1 << 18)
    for (int64_t job = 0; job < std::ssize(lengths) * heads; ++job) {
      const int64_t n = job / heads, h = job % heads;
      const int64_t own_n = case_.packed() ? n : original_of(n, distinct);
      const int64_t own_h = original_of(h / group, distinct) * group + h % group;
      const RandomKey head = key.at("head").at(own_h), stream = key.at("stream").at(own_h).at(own_n);
      const RandomKey rows = key.at("row").at(own_h).at(own_n);
      std::vector<double> values(width);
      for (int64_t t = 0; t < lengths[n]; ++t) {
        filler({head, stream, rows.at(t), t, lengths[n]}, values);
        tensor.write((tokens ? (starts[n] + t) * heads + h : job * lengths[n] + t) * width, values);
      }
    }
    return tensor;
  }

  Tensor offsets(DType dtype) const {
    std::vector<double> at{0};
    for (int64_t n = 0; n < sequences_; ++n) at.push_back(at.back() + static_cast<double>(lengths_[n]));
    return {dtype, {sequences_ + 1}, at};
  }

  const Case& case_;
  RandomKey root_;
  std::vector<int64_t> lengths_;
  int64_t sequences_ = 0;
};

}  // namespace

Call build_call(const Case& c, bool gradients) {
  c.validate();
  if (elements_of(c) > kLargestElements) {
    throw InputError(fmt::format("the case '{}' has {:.3g} elements.", c.line(), elements_of(c)),
                     fmt::format("no more than {} are held in memory.", kLargestElements),
                     "use fewer tokens or heads, or run it with `check`, which holds only a few heads.");
  }
  const Operator& op = c.op();
  const Builder builder(c);
  Tensors tensors;
  for (const InputSpec& spec : op.inputs) {
    if (c.present(spec.name)) tensors.emplace(spec.name, builder.input(spec));
  }
  Options options;
  for (const OptionSpec& spec : op.options) {
    if (!c.is_default(spec.name)) options[spec.name] = c.text(spec.name);
  }
  const Call forward(op, std::move(tensors), options);

  Tensors more = with_stale_nans(forward);
  if (op.derive != nullptr) {
    more = op.derive(forward, [&](std::string_view label, Role role, const Shape& shape) {
      return builder.draw(label, role, shape);
    });
    for (auto& [name, tensor] : more) tensor = tensor.cast(forward.tensor(name).dtype());
  }
  for (const Field& output : forward.results()) {
    if (gradients && c.present("d" + output.name)) more.emplace("d" + output.name, builder.cotangent(output));
  }
  return forward.with(more);
}

}  // namespace fla_verify
