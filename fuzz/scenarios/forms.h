// The forms in which a step can be put to a kernel, as cases: with a pool or gathered states, packed or in a
// batch, and with whichever serving features the kernel has.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fuzz/scenarios/steps.h"
#include "verify/cases/space.h"
#include "verify/check/checker/checker.h"

namespace fla_verify::scenarios {

// What serves one kind of step.
struct Server {
  std::string role;  // "prefill", "decode" or "draft"
  std::shared_ptr<Implementation> implementation;
  CheckSettings settings;

  // The variant that is named for the role, if there is one; else those that are not named for prefills.
  std::vector<Variant> variants(const Operator& op) const;
  Limits limits(const Operator& op, const Variant& variant) const;
  std::vector<std::string> features(const Operator& op, const Variant& variant, Space space) const;
};

// The space, with what all the calls of one scenario share fixed: heads, sizes and the type of the states.
Space shared_space(const Operator& op, const std::vector<Server>& servers, Space space, uint64_t seed);

// Those inside the variant's limits, in the order to try. A form's sequences are the step's rows, except that
// a prefill's may have the nearest lengths that the limits allow.
std::vector<Case> forms_of(const Step& step, const Operator& op, const Server& server, const Variant& variant,
                           const Space& space, uint64_t seed);

}  // namespace fla_verify::scenarios
