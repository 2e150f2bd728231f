// How serving engines call a recurrence: state pools, speculative decoding and checkpoints. docs/serving.md
// has the tensors and options. They all come down to one form, around an untouched definition:
//
//   a sequence starts from a slot, or from zeros      Sequence::state, Sequence::fresh
//   each token continues from a parent's state        parents_of()
//   some of those states are stored                   state_stores()
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "reference/core/call.h"

namespace fla_verify {

// Inputs.
inline constexpr const char* kHasInitialState = "has_initial_state";
inline constexpr const char* kFinalStateIndices = "final_state_indices";
inline constexpr const char* kAcceptedTokens = "num_accepted_tokens";
inline constexpr const char* kTokenStateIndices = "token_state_indices";
inline constexpr const char* kParentTokens = "parent_tokens";
inline constexpr const char* kCheckpointOffsets = "checkpoint_offsets";

// Options.
inline constexpr const char* kStateDtype = "state_dtype";
inline constexpr const char* kRoundEachToken = "round_each_token";
inline constexpr const char* kDisableStateUpdate = "disable_state_update";
inline constexpr const char* kOutputTokenStates = "output_token_states";
inline constexpr const char* kCheckpointInterval = "checkpoint_interval";
inline constexpr const char* kOutputChunkStates = "return_intermediate_states";

// Gives all of them to an operator that has one resumed state and a tensor of Role::slots.
void add_serving(Operator& op);
const OutputSpec& resumed_state(const Operator& op);  // that one

// For an operator that takes this alone.
InputSpec has_initial_state_input();

// The names of the serving inputs and options that an operator, or a call, has.
std::vector<std::string> serving_features(const Operator& op);
std::vector<std::string> serving_features(const Call& call);

// The value of the option state_dtype, if the call has it.
std::optional<DType> declared_state_dtype(const Call& call);

// For each of a sequence's tokens, the one whose state it continues from; -1 is the sequence's start.
std::vector<int64_t> parents_of(const Call& call, const Sequence& sequence);

struct StateStore {
  int64_t sequence = 0;
  int64_t token = 0;     // after which the state is taken, within its sequence; -1 is before the first
  int64_t position = 0;  // in the output: see Field::positions()
};

// What a call stores in an output that holds states, by sequence. Nothing else in that output is judged,
// except that the rest of a pool must not change.
std::vector<StateStore> state_stores(const Call& call, const Field& output);

// How many checkpoints a sequence has in the output `checkpoints`, or with no interval in `chunk_states`.
int64_t checkpoint_count(int64_t length, std::optional<int64_t> interval);

}  // namespace fla_verify
