// What the files of based share. The equations are in definition.cc.
#pragma once

#include <algorithm>

#include "reference/core/head.h"

namespace fla_verify::taylor {

inline constexpr double kEpsilon = 1e-6;

// Covers each pair of a query i and a key j <= i once: visit(i, first, count) stands for `count` keys from
// `first` on. A query meets its keys in several runs, since a long sequence's do not fit in cache together.
void for_each_query(Index length, const auto& visit) {
  constexpr Index kRun = 64;
  for (Index first = 0; first < length; first += kRun) {
    for (Index i = first; i < length; ++i) visit(i, first, std::min(kRun, i + 1 - first));
  }
}

Matrices<double> oracle(const Head<double>& head);
Matrices<Complex> complex_forward(const Head<Complex>& head);
Matrices<double> chunked(const Head<double>& head, Tape& tape);

}  // namespace fla_verify::taylor
