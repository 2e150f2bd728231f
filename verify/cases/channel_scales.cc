#include "verify/cases/channel_scales.h"

#include <algorithm>
#include <cmath>

#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// These keep a state within fp16's range over thousands of tokens.
constexpr double kOrdinaryValue = 0.125;
constexpr int kLeastExponent = -5, kGreatestExponent = 10;

// The gradient of a small channel of k is as large as the queries. This keeps it within fp16's range.
constexpr double kOpposedCotangent = 0x1p-5;

constexpr int64_t kChannelsPerOutlier = 32;

constexpr int64_t kTokensPerMassive = 50, kFirstMassiveGate = 7;
constexpr double kMassiveValue = 200;

std::vector<double> outliers(const Case& c, int64_t width) {
  std::vector<double> factors(width, kOrdinaryValue);
  for (int64_t first = 0; first < width; first += kChannelsPerOutlier) {
    const RandomKey key = RandomKey(c.seed()).at("outliers").at(first);
    factors[first + key.below(std::min(kChannelsPerOutlier, width - first))] *=
        portable::log_uniform(key.at(1), 100, 1000);
  }
  return factors;
}

const std::string& query_axis(const Case& c) { return c.op().find_input(Role::query)->axes.back(); }

// Powers of two: the queries' if sign is 1, and the keys' if it is -1. Keys of unit length have no channel
// above 1.
std::vector<double> opposed(const Case& c, int sign) {
  const auto is_unit_key = [&](const InputSpec& input) {
    return input.role == Role::written_key && input.axes.back() == query_axis(c);
  };
  const bool unit_keys =
      std::ranges::any_of(c.op().inputs, is_unit_key) || contains(c.op().derived_from, Role::written_key);
  std::vector<double> factors(c.size(query_axis(c)));
  for (std::size_t channel = 0; channel < factors.size(); ++channel) {
    const RandomKey key = RandomKey(c.seed()).at("opposed").at(channel);
    const int exponent = kLeastExponent + static_cast<int>(key.below(kGreatestExponent - kLeastExponent + 1));
    factors[channel] = std::ldexp(1.0, sign * (unit_keys ? std::max(exponent, 0) : exponent));
  }
  return factors;
}

bool is_opposed(const Case& c) {
  return c.text("values") == "opposed" && c.op().find_input(Role::query) != nullptr;
}

// Or a residual: a further value for each element of the output, whose activation may overflow.
bool is_output_gate(const Operator& op, const InputSpec& input) {
  return input.role == Role::value && !op.quadratic && op.has_axis("T") &&
         input.axes == op.outputs.front().axes;
}

bool has_key_rows(const Case& c, const std::vector<std::string>& axes) {
  return axes.size() == 4 && axes[0] == "N" && axes[2] == query_axis(c);
}

}  // namespace

ChannelScales ChannelScales::of_input(const Case& c, const InputSpec& input) {
  ChannelScales scales;
  const bool state = input.role == Role::state;

  // The values are what the main output is linear in: for Oja's rule, k. Failing that they are known by their
  // role, unless the operator derives other inputs to fit their usual size.
  const bool derived = is_built_in(c.op()) && c.op().derive != nullptr;
  const std::vector<std::string>& linear_in = c.op().outputs.front().linear_in;
  const bool values = linear_in.empty() && !derived ? &input == c.op().find_input(Role::value)
                                                    : contains(linear_in, input.name);
  if (c.text("values") == "outliers" && !state && values) {
    scales.of_columns_ = outliers(c, c.size(input.axes.back()));
  }
  if (c.text("values") == "massive" && !state && values) scales.of_massive_tokens_ = kMassiveValue;
  if (c.text("values") == "massive" && !values && is_output_gate(c.op(), input)) {
    scales.of_massive_tokens_ = kMassiveValue;
    scales.first_massive_token_ = kFirstMassiveGate;
  }
  if (!is_opposed(c)) return scales;
  if (state && has_key_rows(c, input.axes)) scales.of_rows_ = opposed(c, -1);
  return input.axes.back() == query_axis(c) && !state ? of_draw(c, input.role) : scales;
}

ChannelScales ChannelScales::of_cotangent(const Case& c, const OutputSpec& output) {
  ChannelScales scales;
  if (!is_opposed(c)) return scales;
  scales.of_all_ = kOpposedCotangent;
  if (has_key_rows(c, output.axes)) scales.of_rows_ = opposed(c, 1);
  return scales;
}

ChannelScales ChannelScales::of_draw(const Case& c, Role role) {
  ChannelScales scales;
  if (is_opposed(c) && (role == Role::query || role == Role::key || role == Role::written_key))
    scales.of_columns_ = opposed(c, role == Role::query ? 1 : -1);
  return scales;
}

void ChannelScales::apply(const Row& row, std::span<double> values) const {
  for (std::size_t c = 0; c < std::min(of_columns_.size(), values.size()); ++c) values[c] *= of_columns_[c];
  const double factor = of_all_ *
                        (row.token % kTokensPerMassive == first_massive_token_ ? of_massive_tokens_ : 1) *
                        (of_rows_.empty() ? 1 : of_rows_[row.token % of_rows_.size()]);
  for (double& value : values) value *= factor;
}

}  // namespace fla_verify
