// What the inputs alone tell about a call: where they are bad, where the exact result runs away, and where
// honest rounding ruins it. Heads are examined a group at a time, so memory stays small.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reference/core/call.h"
#include "verify/findings/verdict.h"

namespace fla_verify {

// Something that happens in a tensor. The head counts wide heads.
struct Event {
  std::string tensor;
  Location at;
  double size = 0;
};

// For each argument that has values outside the domain, the earliest; `size` counts them. Earliest first.
std::vector<Event> bad_values(const Call& call);

inline constexpr double kRuined = 0.1;  // RMS error over RMS value, of one head's output

struct Survey {
  // The first token at which the exact output is far larger than a stable recurrence could make it.
  // `size` is the largest value that its head group reaches.
  std::optional<Event> runaway;
  // The first exact value that its result's type cannot hold, outputs before gradients; `size` as above.
  std::optional<Event> overflow;
  // The head whose output an honest chunked kernel gets most wrong, and the token at which it goes past a
  // tenth, if it does. `size` is the RMS error over the RMS value.
  Event rounding;
  Event largest_input;
  double largest_intermediate = 0;
};

// The inputs must lie in the domain.
Survey survey(const Call& call, Precision precision);

}  // namespace fla_verify
