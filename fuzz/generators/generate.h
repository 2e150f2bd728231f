// RapidCheck generators of case descriptions. Tensor elements follow from a case's own seed.
#pragma once

#include <rapidcheck/Gen.h>

#include "verify/cases/space.h"

namespace fla_verify {

// What a case is sure to have. Strata are dealt out by position, so their shares hold in every run.
enum class Stratum {
  one_chunk,       // no sequence above 64 tokens
  few_chunks,      // a sequence of 65 to 260
  long_sequence,   // one above 512
  largest_size,    // a head size at the operator's largest
  many_copies,     // more than 65,535 sequences times heads
  very_long,       // a sequence of over 1,025 tokens
  many_heads,      // 25 to 160
  many_sequences,  // 8 to 160
};

// Both shrink by shrink_tree(), ignore RapidCheck's size, and leave it to the caller to apply the space's
// fixed keys.
rc::Gen<Case> cases_of(const Operator& op, const Space& space, Stratum stratum);

// The same shapes, types and options with other values: a new seed, and one regime drawn again.
rc::Gen<Case> neighbours_of(const Case& c, const Space& space);

}  // namespace fla_verify
