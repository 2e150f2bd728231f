// The l2 norm that a kernel applies to queries and keys.
#pragma once

#include <array>
#include <string>

#include "reference/recurrences/norm.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

struct NormSpelling {
  NormFormula formula;
  const char *setting, *text;
};

inline constexpr std::array<NormSpelling, 4> kNormFormulas = {
    {{NormFormula::sum, "norm=sum", "sqrt(sum(x^2) + {})"},
     {NormFormula::mean, "norm=mean", "sqrt(K (mean(x^2) + {}))"},
     {NormFormula::floor, "norm=floor", "max(sqrt(sum(x^2)), {})"},
     {NormFormula::outside, "norm=outside", "sqrt(sum(x^2)) + {}"}}};

struct Norm {
  NormFormula formula = NormFormula::sum;
  double epsilon = kUsualNormEpsilon;

  static Norm of(const Convention& convention);
  Convention applied_to(const Convention& convention) const;

  std::string description() const;  // "an epsilon of 1e-12 in the l2 norm, as in sqrt(sum(x^2) + 1e-12)"

  bool operator==(const Norm&) const = default;
};

}  // namespace fla_verify
