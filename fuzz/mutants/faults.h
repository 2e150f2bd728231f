// The kinds of fault, each of which has shipped in a real kernel. docs/selftest.md says how each is planted.
#pragma once

#include <fla_plugin.h>

#include "reference/tensor/chunk.h"

namespace fla_verify::mutants {

enum class Fault {
  none,
  dead_row_exp,
  tail_last_row,
  overread,
  overwrite,
  unwritten_memory,
  sign_as_mask,
  factored_decay_range,
  sum_cancellation,
  rounded_cancellation,
  unstable_inverse,
  narrow_intermediate,
  norm_epsilon,
  carry_decay,
  state_handoff,
  sequence_boundary,
  empty_sequence,
  head_mapping,
  kv_axis_mixup,
  layout_assumed,
  index_overflow,
  grid_limit,
  split_reduction,
  sync_hazard,
  config_dependent,
  option_path,
  stale_cache,
};

inline constexpr int kChunk = kUsualChunk;

// One step of a plugin that has the fault.
void run_mutant(const FlaCall& call, bool backward, Fault fault);

}  // namespace fla_verify::mutants
