#pragma once

#include "reference/core/tape.h"

namespace fla_verify::dplr {

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::dplr
