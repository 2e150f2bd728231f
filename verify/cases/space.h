// Which cases a run may have: the keys that --set and --model pin.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "verify/cases/case.h"
#include "verify/cases/limits.h"

namespace fla_verify {

struct Space {
  using Keys = std::vector<std::pair<std::string, std::string>>;

  bool extreme = false;     // includes the regimes that other people's kernels opt into
  bool few_shapes = false;  // keeps to a few head counts and sizes, for kernels that compile per shape
  Keys fixed;               // that every case has, where its operator does
  std::string model;        // that those keys come from
  int64_t longest = 0;      // if not 0, the most tokens in a sequence whose length is not fixed
  Keys usual;               // the model's regimes, for a case that names no other
  int64_t largest_copied_state = int64_t{32} * 32;  // in elements: see with_affordable_copies()
  std::vector<std::string> serving;                 // the serving inputs and options that the kernel lists

  bool fixes(std::string_view key) const;
};

// The case with the space's fixed keys. Throws InputError if a value does not suit its key.
Case with_fixed_keys(Case c, const Space& space);

// The same, for a case that the user wrote. Throws InputError if a key that it gives would change.
Case pinned_as_written(const Case& c, Space space);

// The same, for a case that was made for another run. Nothing if it contradicts the fixed keys, or has many
// copies where the shape is fixed: so many of that shape may not fit in memory.
std::optional<Case> within(const Space& space, const Case& c);

// The nearest case that has the fixed keys and that the limits admit. If there is none, it has the keys.
Case inside(const Case& c, const Space& space, const Limits& limits = {});

// The serving inputs and options that a run's cases may have: those that the kernel lists, and those that
// the fixed keys or the limits ask for.
std::vector<std::string> explored_features(const Operator& op, const Space& space, const Limits& limits = {});

// Whether `changed` still has each fixed key that `c` has. A listed case may lack some.
bool keeps_fixed_keys(const Case& c, const Case& changed, const Space& space);

// `changed` was made from a case of many copies, which is cheap only while it is tiny. This keeps the number
// of sequences times heads, and gives up first the gradients and then the copies as the case grows.
Case with_affordable_copies(const Case& original, Case changed, const Space& space);

}  // namespace fla_verify
