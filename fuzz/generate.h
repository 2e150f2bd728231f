// Random case descriptions, by RapidCheck. Tensor elements follow from a case's own seed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "verify/cases/case.h"

namespace fla_verify {

// Which cases a run may draw.
struct Space {
  bool extreme = false;  // includes the regimes that other people's kernels opt into
  bool few_shapes =
      false;  // keeps to a small pool of head counts and sizes, for kernels that compile per shape
  std::vector<std::pair<std::string, std::string>>
      fixed;            // keys that every case has, where its operator does
  std::string model;    // that those keys come from
  int64_t longest = 0;  // if not 0, the most tokens in a sequence whose length is not fixed
};

// What a case is sure to have. Strata are dealt out by position, so their shares hold in every run.
enum class Stratum {
  one_chunk,      // no sequence above 64 tokens
  few_chunks,     // a sequence of 65 to 260
  long_sequence,  // one above 512
  largest_size,   // a head size at the operator's largest
  many_copies,    // more than 65,535 sequences times heads
};

Case draw_case(const Operator& op, const Space& space, Stratum stratum, uint64_t seed);

// The same shapes, types and options with other values: a new seed, and one regime drawn again.
Case draw_neighbour(const Case& c, const Space& space, uint64_t seed);

// The case with the space's fixed keys. Throws InputError if a value does not suit its key.
Case with_fixed_keys(Case c, const Space& space);

// The same, for a case that was made for another run. Nothing if it contradicts the fixed keys.
std::optional<Case> within(const Space& space, const Case& c);

// Whether `changed` still has each fixed key that `c` has. A listed case may lack some.
bool keeps_fixed_keys(const Case& c, const Case& changed, const Space& space);

// False for a case of many copies when the shape is fixed: so many of that shape may not fit in memory.
bool fits_fixed_keys(const Case& c, const Space& space);

}  // namespace fla_verify
