#include "verify/explain/diagnose/traces.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "reference/core/evaluate.h"
#include "reference/recurrences/norm.h"
#include "verify/explain/diagnose/cut.h"

namespace fla_verify {
namespace {

using Row = std::span<const double>;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Scaled first, since a diverging state's squares overflow long before it does.
double norm(Row row) {
  double largest = 0, squares = 0;
  for (const double x : row) largest = std::max(largest, std::abs(x));
  for (const double x : row) squares += largest > 0 || std::isnan(x) ? (x / largest) * (x / largest) : 0;
  return largest * std::sqrt(squares);
}

const Field* field_of(const Call& call, Role role) {
  const InputSpec* spec = call.op().find_input(role);
  return spec == nullptr ? nullptr : call.find_field(spec->name);
}

bool is_raw(const Call& call, const Field& field) {
  return !field.input->raw_when.empty() && call.holds(field.input->raw_when);
}

// One head's elements. A narrow head serves every wide one.
std::vector<double> head_values(const Field& field, const Tensor& tensor, int64_t head) {
  if (field.head_axis() < 0) return tensor.values();
  const int64_t own = std::min(head, field.heads() - 1);
  return tensor.slice(field.head_axis(), own, own + 1).values();
}

template <class Reduce>
Trace each_row(const Field& field, const Tensor& tensor, int64_t head, Reduce reduce) {
  const std::vector<double> values = head_values(field, tensor, head);
  Trace trace(field.per_token() ? field.positions() : 0);
  const std::size_t width = values.size() / std::max<std::size_t>(trace.size(), 1);
  for (std::size_t t = 0; t < trace.size(); ++t) trace[t] = reduce(Row(values).subspan(t * width, width));
  return trace;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

Trace row_norms(const Field& field, const Tensor& tensor, int64_t head) {
  return each_row(field, tensor, head, norm);
}

const Field* key_field(const Call& call) {
  const Field* written = field_of(call, Role::written_key);
  return written != nullptr ? written : field_of(call, Role::key);
}

Trace key_norms(const Call& call, int64_t head) {
  const Field* key = key_field(call);
  if (key == nullptr) return {};
  Trace trace = row_norms(*key, call.tensor(key->name), head);
  for (double& x : trace) x = is_raw(call, *key) ? x / std::sqrt(x * x + norm_epsilon(call)) : x;
  return trace;
}

Trace key_alignment(const Call& call, int64_t head) {
  const Field* key = key_field(call);
  if (key == nullptr) return {};
  Row before;
  return each_row(*key, call.tensor(key->name), head, [&](Row row) {
    const double size = norm(row) * norm(before);
    const double product = std::inner_product(before.begin(), before.end(), row.begin(), 0.0);
    before = row;
    return size == 0 ? 0 : std::abs(product) / size;
  });
}

Trace log_decays(const Call& call, int64_t head) {
  const Field* gate = field_of(call, Role::gate);
  if (gate == nullptr) return {};
  const auto parameter = [&](Role role) {
    const Field* field = field_of(call, role);
    return field == nullptr ? std::vector<double>{0} : head_values(*field, call.tensor(field->name), head);
  };
  const double rate = std::exp(parameter(Role::gate_rate).front());
  const std::vector<double> bias = parameter(Role::gate_bias);
  const auto activated = [&](double x) {
    if (!is_raw(call, *gate)) return x;
    if (call.holds("lower_bound")) return call.number("lower_bound") * sigmoid(rate * x);
    return -rate * (std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
  };
  return each_row(*gate, call.tensor(gate->name), head, [&](Row row) {
    double fastest = std::numeric_limits<double>::infinity();
    for (std::size_t i = 0; i < row.size(); ++i) {
      const double g = activated(row[i] + bias[i % bias.size()]);
      if (std::isnan(g)) return kNaN;
      fastest = std::min(fastest, g);
    }
    return fastest;
  });
}

Trace steps(const Call& call, int64_t head) {
  const Field* step = field_of(call, Role::step);
  if (step == nullptr) return {};
  const double largest = call.holds("allow_neg_eigval") ? 2 : 1;
  return each_row(*step, call.tensor(step->name), head, [&](Row row) {
    const double x = std::isnan(norm(row)) ? kNaN : *std::ranges::max_element(row);
    return is_raw(call, *step) ? largest * sigmoid(x) : x;
  });
}

Trace write_gains(const Call& call, int64_t head) {
  if (field_of(call, Role::written_key) == nullptr) return {};
  Trace gains = key_norms(call, head);
  const Trace beta = steps(call, head);
  for (std::size_t t = 0; t < gains.size(); ++t) gains[t] *= gains[t] * (beta.empty() ? 1 : beta[t]);
  return gains;
}

Trace state_norms(const Call& whole, int64_t head, int64_t stride) {
  const OutputSpec* state = carried_state(whole.op());
  if (state == nullptr) return {};
  const Call call = whole.with_final_states().forward_only();
  Trace trace;
  Tensors changed;
  while (std::ssize(trace) < call.size("T")) {
    const int64_t begin = std::ssize(trace), end = std::min(begin + stride, call.size("T"));
    for (const Field& field : call.arguments()) {
      if (field.axis("T") >= 0)
        changed[field.name] = call.tensor(field.name).slice(field.axis("T"), begin, end);
    }
    const Tensors after = evaluate_oracle(call.with(changed));
    for (const OutputSpec& output : call.op().outputs) {
      if (!output.resumes.empty()) changed[output.resumes] = after.at(output.name);
    }
    trace.resize(end, norm(head_values(*call.find_field(state->name), after.at(state->name), head)));
  }
  return trace;
}

}  // namespace fla_verify
