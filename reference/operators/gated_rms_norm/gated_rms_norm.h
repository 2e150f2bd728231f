#pragma once

#include "reference/core/tape.h"

namespace fla_verify::rms_norm {

// How many channels are normalised together.
inline Index group_width(const Call& call) {
  return call.holds("group_size") ? static_cast<Index>(call.number("group_size")) : call.size("D");
}

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::rms_norm
