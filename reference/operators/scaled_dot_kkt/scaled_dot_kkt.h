// What the files of scaled_dot_kkt share. The equations are in definition.cc.
#pragma once

#include "reference/operators/solve_tril/solve_tril.h"

namespace fla_verify::kkt {

template <class Scalar>
Matrices<Scalar> oracle(const Head<Scalar>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::kkt
