// The l2 norm that a kernel applies to queries and keys, and the search for it from the kernel's results.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reference/recurrences/norm.h"
#include "verify/conventions/convention.h"
#include "verify/tolerance/envelope.h"

namespace fla_verify {

struct Norm {
  NormFormula formula = NormFormula::sum;
  double epsilon = kUsualNormEpsilon;

  static Norm of(const Convention& convention);
  Convention applied_to(const Convention& convention) const;

  std::string description() const;  // "an epsilon of 1e-12 in the l2 norm, as in sqrt(sum(x^2) + 1e-12)"

  bool operator==(const Norm&) const = default;
};

// A call, and what a kernel answered.
struct Observation {
  Call call;
  Candidate answer;
};

// The call itself, and then the same with the rows of a normalised input at each length from 0.1 down, by
// factors of 10. Together they show any epsilon and its place. Empty if the call normalises nothing.
std::vector<Call> norm_probes(const Call& call);

// A norm under which every answer passes, if some fail under the calls' own. Where several do, the commonest.
std::optional<Norm> fitting_norm(const std::vector<Observation>& observations);

}  // namespace fla_verify
