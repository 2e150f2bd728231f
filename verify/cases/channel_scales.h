// The value regimes that give channels sizes of their own: `outliers` and `opposed`; or tokens: `massive`. A
// factor depends on the seed and the channel or token alone, so tensors that meet in a product agree,
// whatever their heads.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "verify/cases/case.h"
#include "verify/cases/regimes.h"

namespace fla_verify {

// The factors for one tensor. By default, and in every other regime, there are none.
class ChannelScales {
 public:
  ChannelScales() = default;

  static ChannelScales of_input(const Case& c, const InputSpec& input);
  static ChannelScales of_cotangent(const Case& c, const OutputSpec& output);
  static ChannelScales of_draw(const Case& c, Role role);  // for Operator::derive

  void apply(const Row& row, std::span<double> values) const;

 private:
  double of_all_ = 1, of_massive_tokens_ = 1;
  int64_t first_massive_token_ = 0;
  std::vector<double> of_columns_, of_rows_;  // a state has the keys' channels as its rows
};

}  // namespace fla_verify
