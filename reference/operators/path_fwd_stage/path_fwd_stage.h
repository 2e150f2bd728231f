// What the files of path_fwd_stage share. The equations are in definition.cc.
#pragma once

#include "reference/core/head.h"

namespace fla_verify::path_stage {

Matrices<double> oracle(const Head<double>& head);
Matrices<Complex> complex_forward(const Head<Complex>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::path_stage
