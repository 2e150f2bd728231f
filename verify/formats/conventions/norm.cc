#include "verify/formats/conventions/norm.h"

#include <fmt/format.h>

#include <algorithm>

#include "verify/formats/conventions/descriptions.h"

namespace fla_verify {
namespace {

const NormSpelling& spelling_of(NormFormula formula) {
  return *std::ranges::find(kNormFormulas, formula, &NormSpelling::formula);
}

}  // namespace

Norm Norm::of(const Convention& convention) {
  const std::string setting = "norm=" + convention.value("norm");
  return {std::ranges::find(kNormFormulas, setting, &NormSpelling::setting)->formula,
          std::stod(convention.value("norm_eps"))};
}

Convention Norm::applied_to(const Convention& convention) const {
  return convention.with(spelling_of(formula).setting).with("norm_eps=" + number_text(epsilon));
}

std::string Norm::description() const {
  const std::string number = number_text(epsilon);
  return fmt::format("an epsilon of {} in the l2 norm, as in {}", number,
                     fmt::format(fmt::runtime(spelling_of(formula).text), number));
}

}  // namespace fla_verify
