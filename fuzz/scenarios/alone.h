// A request as it would run alone: with no pool, no batch, and no draft that was rejected.
#pragma once

#include <span>
#include <vector>

#include "reference/core/call.h"

namespace fla_verify::scenarios {

class Alone {
 public:
  // Takes those tokens of a call's sequence that lead to `token`, itself included.
  void advance(const Call& call, const Sequence& sequence, int64_t token, Precision precision);

  // How far a state, [1, ...], lies from this request's, over what honest rounding in the same steps allows.
  double ratio(const Tensor& state) const;

 private:
  void advance(const Call& piece, Precision precision);

  std::vector<Tensor> states_;  // the exact one, then one for each noisy run; none before the first token
  Precision precision_ = Precision::fp64;  // the coarsest so far
  int64_t tokens_ = 0;
};

}  // namespace fla_verify::scenarios
