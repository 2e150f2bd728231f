#include "verify/explain/diagnose/survey.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <tuple>

#include "reference/core/domain.h"
#include "reference/core/evaluate.h"
#include "reference/core/parallel.h"
#include "verify/judge/tolerance/rows.h"

namespace fla_verify {
namespace {

using tolerance::Rows;
using tolerance::Segment;

// Scaling the written keys by n scales a stable result by n^2 at most; this much more is a runaway.
constexpr double kRunaway = 100;
// With no key to scale, a result is taken for a polynomial of the inputs, of this degree at most.
constexpr double kDegree = 5, kPolynomialSlack = 1e4;
constexpr int kMostThreads = 4;  // each holds a head group's results in float64

bool earlier(const Event& a, const Event& b) {
  return std::tie(a.at.token, a.at.head) < std::tie(b.at.token, b.at.head);
}

void keep_earliest(std::optional<Event>& kept, const std::optional<Event>& other) {
  if (other && (!kept || earlier(*other, *kept))) kept = other;
}

// Calls visit(location, values) for every row that some sequence owns.
void each_row(const Call& call, const Field& field, const Tensor& tensor,
              const std::function<void(const Location&, std::span<const double>)>& visit) {
  const Rows rows(call, field);
  const int64_t spread = call.wide_heads() / rows.heads();
  std::vector<double> values(rows.width());
  for (const Segment& segment : rows.segments()) {
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      tensor.read(rows.first_element(row), values);
      Location at = rows.locate(segment, row);
      at.head *= spread;
      visit(at, values);
    }
  }
}

// The earliest element that `is_hit`; the size counts them.
std::optional<Event> first_hit(const Call& call, const Field& field, const Tensor& tensor,
                               const std::function<bool(double)>& is_hit) {
  std::optional<Event> first;
  double count = 0;
  each_row(call, field, tensor, [&](const Location& at, std::span<const double> values) {
    const auto hits = std::ranges::count_if(values, is_hit);
    if (hits > 0) keep_earliest(first, Event{field.name, at});
    count += static_cast<double>(hits);
  });
  if (first) first->size = count;
  return first;
}

// The largest magnitude; NaN counts as infinite.
Event peak_of(const Call& call, const Field& field, const Tensor& tensor) {
  Event peak = {field.name};
  each_row(call, field, tensor, [&](const Location& at, std::span<const double> values) {
    for (const double x : values) {
      const double size = std::isnan(x) ? HUGE_VAL : std::abs(x);
      if (size > peak.size) peak.at = at, peak.size = size;
    }
  });
  return peak;
}

std::optional<Event> first_above(const Call& call, const Field& field, const Tensor& tensor, double bound) {
  std::optional<Event> first =
      first_hit(call, field, tensor, [&](double x) { return !(std::abs(x) <= bound); });
  if (first) first->size = peak_of(call, field, tensor).size;
  return first;
}

// Gates are left out: a huge one only forgets.
Event largest_input(const Call& call) {
  Event largest;
  for (const Field& field : call.arguments()) {
    if (!is_floating(field.dtype) || (field.input != nullptr && field.input->role == Role::gate)) continue;
    const Event peak = peak_of(call, field, call.tensor(field.name));
    if (peak.size > largest.size) largest = peak;
  }
  return largest;
}

// What the output may reach unless the recurrence is unstable. With written keys of at most unit length it
// cannot be, so the same call with its keys cut to that length is the measure.
double stable_bound(const Call& call, double largest_input) {
  const InputSpec* key = call.op().find_input(Role::written_key);
  if (key == nullptr) {
    return kPolynomialSlack * static_cast<double>(call.size("T")) *
           std::pow(std::max(largest_input, 1.0), kDegree);
  }
  if (!key->raw_when.empty() && call.holds(key->raw_when)) return HUGE_VAL;
  const Tensor& keys = call.tensor(key->name);
  std::vector<double> values = keys.values();
  double longest = 1;
  for (std::span<double> rest(values); !rest.empty(); rest = rest.subspan(keys.shape().back())) {
    const std::span<double> row = rest.first(keys.shape().back());
    double squares = 0;
    for (const double x : row) squares += x * x;
    for (double& x : row) x /= std::max(std::sqrt(squares), 1.0);
    longest = std::max(longest, std::sqrt(squares));
  }
  if (longest <= 1) return HUGE_VAL;
  const Call stable = call.forward_only().with({{key->name, Tensor(keys.dtype(), keys.shape(), values)}});
  const Field& output = stable.results().front();
  return kRunaway * longest * longest * peak_of(stable, output, evaluate_oracle(stable).at(output.name)).size;
}

Event worst_rounding(const Call& call, const Field& output, const Tensor& exact, const Tensor& rounded) {
  const Rows rows(call, output);
  const std::vector<double> errors = tolerance::error_moments(rows, rounded, exact).square;
  const std::vector<double> power = tolerance::signal_of(rows, exact).power;
  Event worst = {output.name, {}, -1};
  for (const Segment& segment : rows.segments()) {
    double error = 0, signal = 0;
    for (int64_t row = segment.begin; row < segment.end; ++row) error += errors[row], signal += power[row];
    const double size = error == 0 ? 0 : std::isnan(error / signal) ? HUGE_VAL : std::sqrt(error / signal);
    if (segment.begin == segment.end || size <= worst.size) continue;
    const double ruined = kRuined * kRuined * signal / static_cast<double>(segment.end - segment.begin);
    int64_t row = segment.begin;
    while (row < segment.end && errors[row] <= ruined) ++row;
    worst = {output.name, rows.locate(segment, row < segment.end ? row : segment.begin), size};
  }
  return worst;
}

Survey survey_group(const Call& call, Precision precision) {
  Survey found = {.largest_input = largest_input(call)};
  const Tensors exact = evaluate_oracle(call);
  const Field& output = call.results().front();
  found.runaway =
      first_above(call, output, exact.at(output.name), stable_bound(call, found.largest_input.size));
  for (const Field& field : call.results()) {
    if (found.overflow) break;
    found.overflow =
        first_above(call, field, exact.at(field.name), format_of(precision_of(field.dtype)).largest);
  }
  const Tensors rounded = evaluate_chunked(call.forward_only(), {Rounding::Kind::nearest, precision},
                                           &found.largest_intermediate);
  found.rounding = worst_rounding(call, output, exact.at(output.name), rounded.at(output.name));
  return found;
}

void join(const Call& call, Survey& all, Survey part, int64_t first_head) {
  for (Event* event : {part.runaway ? &*part.runaway : nullptr, part.overflow ? &*part.overflow : nullptr,
                       &part.rounding, &part.largest_input}) {
    if (event != nullptr && event->at.head >= 0) event->at.head += first_head;
  }
  keep_earliest(all.runaway, part.runaway);
  // Results are listed outputs first, and an overflow in one explains those in the later ones.
  if (all.overflow && part.overflow && all.overflow->tensor != part.overflow->tensor) {
    (call.find_field(part.overflow->tensor) < call.find_field(all.overflow->tensor) ? all : part)
        .overflow.reset();
  }
  keep_earliest(all.overflow, part.overflow);
  if (first_head == 0 || part.rounding.size > all.rounding.size) all.rounding = part.rounding;
  if (part.largest_input.size > all.largest_input.size) all.largest_input = part.largest_input;
  all.largest_intermediate = std::max(all.largest_intermediate, part.largest_intermediate);
}

}  // namespace

std::vector<Event> bad_values(const Call& call) {
  std::vector<Event> events;
  for (const Field& field : call.arguments()) {
    if (!is_floating(field.dtype)) continue;
    const auto is_bad = [allows = value_domain(call, field)](double x) { return !allows(x); };
    if (const auto event = first_hit(call, field, call.tensor(field.name), is_bad)) events.push_back(*event);
  }
  std::ranges::stable_sort(events, earlier);
  return events;
}

Survey survey(const Call& call, Precision precision) {
  std::vector<Survey> parts(call.groups());
  parallel_for(call.groups(), std::min(omp_get_max_threads(), kMostThreads),
               [&](int64_t h) { parts[h] = survey_group(call.group(h), precision); });
  Survey all;
  for (int64_t h = 0; h < call.groups(); ++h) join(call, all, parts[h], h * call.heads_per_group());
  return all;
}

}  // namespace fla_verify
