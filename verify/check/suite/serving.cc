#include "verify/check/suite/serving.h"

namespace fla_verify {
namespace {

constexpr bool kEveryOption = true;

// A case keeps those of its serving features that the run explores, so the examples mix them freely.
constexpr ServingRow kServingRows[] = {
    {"lengths=3,70,1,0,2 with=state_indices,has_initial_state", "the states and calls of serving engines",
     ""},
    {"", "fresh sequences", "with=has_initial_state"},
    {"B=3 T=1 with=has_initial_state seed=1", "fresh sequences", "with=has_initial_state"},
    // State types.
    {"lengths=1,70,5 state_dtype=bf16", "bf16 states", "state_dtype=bf16"},
    {"B=4 T=1 with=state_indices pool=padded state_dtype=bf16", "bf16 states", "state_dtype=bf16"},
    {"B=2 T=5 dtype=fp16 state_dtype=fp16", "fp16 states", "state_dtype=fp16"},
    {"B=2 T=5 state_dtype=fp8_e4m3", "fp8 states", "state_dtype=fp8_e4m3,fp8_e5m2"},
    {"B=2 T=5 state_dtype=fp8_e5m2", "fp8 states", "state_dtype=fp8_e4m3,fp8_e5m2"},
    {"T=12 state_dtype=bf16 round_each_token=true", "round_each_token", "round_each_token=true"},
    // Pools.
    {"B=3 T=1 with=state_indices,final_state_indices", "separate slots to read and write",
     "with=final_state_indices"},
    {"lengths=1,1,5,2,1,0 with=state_indices,final_state_indices,has_initial_state pool=padded layout=paged",
     "a pool with padded slots", "with=state_indices layout=paged"},
    {"B=3 T=1 with=state_indices,final_state_indices,has_initial_state layout=paged_far",
     "a pool past element 2^31", "with=state_indices layout=paged_far"},
    {"lengths=1,70,5 with=state_indices state_dtype=bf16 layout=paged", "a pool with padded slots",
     "with=state_indices layout=paged"},
    {"lengths=1,1,5 with=state_indices state_dtype=bf16 layout=paged_far", "a pool past element 2^31",
     "with=state_indices layout=paged_far"},
    // Speculative decoding.
    {"B=3 T=4 with=state_indices,num_accepted_tokens pool=padded", "counts of accepted tokens",
     "with=num_accepted_tokens"},
    {"lengths=3,1,4,2 with=state_indices,num_accepted_tokens pool=padded state_dtype=bf16 index_dtype=int64",
     "counts of accepted tokens", "with=num_accepted_tokens"},
    {"B=2 T=3 with=state_indices,num_accepted_tokens accepted=none", "sequences with no accepted token",
     "with=num_accepted_tokens accepted=none"},
    {"B=2 T=2 with=state_indices,num_accepted_tokens layout=paged_far", "a table of slots past element 2^31",
     "with=num_accepted_tokens layout=paged_far"},
    {"B=3 T=4 with=state_indices,token_state_indices pool=padded", "a slot for each token",
     "with=token_state_indices"},
    {"B=3 T=3 with=state_indices output_token_states=true disable_state_update=true",
     "the state after each token", "output_token_states=true"},
    {"", "calls that leave the pool alone", "disable_state_update=true"},
    {"lengths=2,1,4 with=state_indices pool=padded output_token_states=true state_dtype=bf16",
     "the state after each token", "output_token_states=true"},
    {"B=2 T=7 with=state_indices,parent_tokens output_token_states=true disable_state_update=true",
     "trees of drafts", "with=parent_tokens"},
    {"lengths=6,3 with=state_indices,parent_tokens,token_state_indices output_token_states=true",
     "trees of drafts", "with=parent_tokens"},
    // Checkpoints.
    {"lengths=130,20,64 checkpoint_interval=64", "checkpoints at an interval",
     "checkpoint_interval!=default"},
    {"lengths=70,3,140,65 with=checkpoint_offsets", "a checkpoint for each sequence",
     "with=checkpoint_offsets"},
    {"lengths=65,0,64 return_intermediate_states=true", "the state that enters each chunk",
     "return_intermediate_states=true"},
    // Each of these may be a kernel of its own, which must know grouped heads and the options too.
    {"B=2 T=9 H=2 group=2 with=state_indices,num_accepted_tokens", "counts of accepted tokens",
     "with=num_accepted_tokens", kEveryOption},
    {"B=2 T=9 H=2 group=2 with=state_indices,token_state_indices", "a slot for each token",
     "with=token_state_indices", kEveryOption},
    {"B=2 T=9 H=2 group=2 with=state_indices,parent_tokens output_token_states=true "
     "disable_state_update=true",
     "the state after each token", "output_token_states=true", kEveryOption},
    {"lengths=70,3 H=2 group=2 with=state_indices,has_initial_state,checkpoint_offsets "
     "checkpoint_interval=64",
     "the states and calls of serving engines", "", kEveryOption},
};

}  // namespace

std::span<const ServingRow> serving_rows() { return kServingRows; }

}  // namespace fla_verify
