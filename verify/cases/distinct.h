// Cases of real size. With `distinct=2`, only the first two head groups and the first two batch entries have
// values of their own, and the others are copies of them:
//
//   gated_delta_rule B=8 T=2048 H=16 HV=32 K=128 V=128 distinct=2
//
// Heads and sequences are independent, so the oracle needs only the originals.
#pragma once

#include <cstdint>

#include "verify/cases/case.h"

namespace fla_verify {

inline constexpr const char* kDistinct = "distinct";

// Only a case's originals need to fit in host memory.
inline constexpr int64_t kLargestCopiedElements = 16 * kLargestElements;

// From this many elements on, a case is judged by a sample where it can be, and the laws run on a shorter
// one.
inline constexpr double kManyElements = 1 << 25;

// The index that this one is a copy of: its digit sum in base `distinct`, modulo that. With 2 it is the
// Thue-Morse sequence, which has no period, so a kernel that drops a bit of an index reads other values.
int64_t original_of(int64_t index, int64_t distinct);

int64_t distinct_of(const Case& c);  // without the key, more than any count

double elements_of(const Case& c);  // in the inputs and outputs; floating point cannot wrap
int64_t tokens_times_heads(const Case& c);

// The case without the copies that its results do not depend on. A weight's gradient depends on every batch
// entry, and a weight that the heads share on every head.
Case originals_of(const Case& c);

// With `distinct`, unless the case has that key or gains nothing by it.
Case with_copies(const Case& c);

}  // namespace fla_verify
