// The serving side of a case: its pool's slots, its counts and its trees of drafts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "verify/cases/case.h"

namespace fla_verify {

// The names of the serving inputs and options that it has.
std::vector<std::string> serving_features(const Case& c);

// Whether it has any of them but state_dtype, as Call::serving().
bool is_serving(const Case& c);

// Whether it stores the state after each token, in the pool or in an output.
bool keeps_token_states(const Case& c);

std::optional<DType> state_dtype_of(const Case& c);  // unless it is the default

// The case with only these of its serving features.
Case with_serving_only(Case c, const std::vector<std::string>& kept);

// The sizes of the axes N, which is the pool's if there is one, and NC.
int64_t state_count(const Case& c);
int64_t checkpoint_count(const Case& c);

// An input of Role::slots or Role::index.
Tensor build_indices(const Case& c, const InputSpec& input);

// The call's initial states, if it may have fresh sequences. Some of their slots then hold NaN, as a slot
// does whose last request diverged.
Tensors with_stale_nans(const Call& call);

}  // namespace fla_verify
