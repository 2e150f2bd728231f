#pragma once

#include <algorithm>
#include <cmath>

#include "reference/core/tape.h"

namespace fla_verify::ssd {

struct StepLimits {
  explicit StepLimits(const Call& call)
      : least(call.number("dt_min")), most(call.holds("dt_max") ? call.number("dt_max") : HUGE_VAL) {}

  double clamp(double dt) const { return std::min(std::max(dt, least), most); }

  double least, most;
};

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::ssd
