// The l2 norm's epsilon, and where it goes. Operators are defined with the first formula and 1e-6; a
// convention asks for others through options that only its copy of the description has.
#pragma once

#include "reference/core/call.h"

namespace fla_verify {

// The divisor n of a row x with s = sum(x^2).
enum class NormFormula {
  sum,      // sqrt(s + epsilon)
  mean,     // sqrt(s + K epsilon): an RMS norm, rescaled
  floor,    // max(sqrt(s), epsilon)
  outside,  // sqrt(s) + epsilon
};

inline constexpr const char* kNormFormulaOption = "l2norm_formula";
inline constexpr const char* kNormEpsilonOption = "l2norm_epsilon";
inline constexpr double kUsualNormEpsilon = 1e-6;

inline double norm_epsilon(const Call& call) {
  return call.holds(kNormEpsilonOption) ? call.number(kNormEpsilonOption) : kUsualNormEpsilon;
}

inline NormFormula norm_formula(const Call& call) {
  if (!call.holds(kNormFormulaOption)) return NormFormula::sum;
  return static_cast<NormFormula>(call.number(kNormFormulaOption));
}

}  // namespace fla_verify
