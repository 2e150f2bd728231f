// The things that a run must show about a kernel, whichever cases show them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "verify/cases/space.h"

namespace fla_verify {

struct Obligation {
  enum class Rank {
    essential,  // without it most of the operator is unjudged, so only a declaration or a pin excuses it
    core,       // `fuzz` has run too few cases until it has reached it
    further,
  };

  std::string what;  // as it reads after "Never judged:"
  Rank rank = Rank::further;
  Limits shows;  // a case meets it if these admit the case's longest sequence
  Case example;  // that meets it where the kernel has no limits

  bool serving = false;  // its example is a case only as far as the run explores serving

  bool is_met_by(const Traits& traits) const;
  bool implies(const Obligation& other) const;
};

// In the order of the suite. Several may share an example; one that shows nothing only adds its example.
const std::vector<Obligation>& obligations(const Operator& op, bool extreme);

// Its example in a run with these pins and limits. A serving obligation has none if the run cannot meet it.
std::optional<Case> example_inside(const Obligation& obligation, const Space& space, const Limits& limits);

// A case from those of these keys and tensors that the operator has. `group` is the ratio of wide to narrow
// heads, and sizes are capped at the operator's largest.
Case case_from(const Operator& op, std::string_view keys);

}  // namespace fla_verify
