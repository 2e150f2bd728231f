// The search for the l2 norm that a kernel applies, from its results.
#pragma once

#include <optional>
#include <vector>

#include "verify/formats/conventions/norm.h"
#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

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
