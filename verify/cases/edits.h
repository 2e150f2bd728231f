// Changes to a case that touch several keys at once. The suite, the generator and the shrinker share them.
#pragma once

#include <cstdint>
#include <functional>

#include "verify/cases/case.h"

namespace fla_verify {

// H narrow heads, each shared by `group` wide ones where the operator groups heads.
void set_heads(Case& c, int64_t heads, int64_t group);
Case with_heads(Case c, int64_t heads, int64_t group);
int64_t group_size(const Case& c);

// New lengths for its sequences, packed or not; the tokens past the last offset stay.
void set_sequences(Case& c, const std::vector<int64_t>& lengths);
Case with_each_length(Case c, const std::function<int64_t(int64_t)>& change);
Case capped_lengths(const Case& c, int64_t cap);
Case without_empty(const Case& c);  // an empty sequence gets one token
Case unpacked(Case c);              // a packed case becomes its longest sequence
int64_t longest_length(const Case& c);
int64_t tail_length(const Case& c);

// The size closest to `wanted` that fuzzing may give an axis.
int64_t nearest_size(const AxisSpec& axis, int64_t wanted);

// With whatever its options and optional tensors need.
Case with_needs(Case c);

// With the options and optional tensors whose needs are not met taken out.
Case without_unmet(Case c);

Case without_states(Case c);
Case without_extremes(Case c);

}  // namespace fla_verify
