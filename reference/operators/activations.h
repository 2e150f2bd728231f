// The activations of the definitions. None overflows, and each is analytic, for complex-step derivatives.
#pragma once

#include <cmath>

#include "reference/core/head.h"

namespace fla_verify {

inline double log_one_plus(double x) { return std::log1p(x); }
inline Complex log_one_plus(Complex x) { return std::log(1.0 + x); }

template <class Scalar>
Scalar logistic(Scalar x) {
  return std::real(x) > 0 ? 1.0 / (1.0 + std::exp(-x)) : std::exp(x) / (1.0 + std::exp(x));
}

inline double logistic_slope(double x) { return logistic(x) * logistic(-x); }

template <class Scalar>
Scalar soft_plus(Scalar x) {
  return std::real(x) > 0 ? x + log_one_plus(std::exp(-x)) : log_one_plus(std::exp(x));
}

template <class Scalar>
Scalar silu(Scalar x) {
  return x * logistic(x);
}

inline double silu_slope(double x) { return logistic(x) + x * logistic_slope(x); }

}  // namespace fla_verify
