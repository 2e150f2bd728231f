// Runs a chunked form along one sequence, with only a few chunks on the tape at a time.
#pragma once

#include <functional>

#include "reference/core/tape.h"

namespace fla_verify {

// What one chunk hands to the next. The gates' total serves only the backward: a kernel's running sum may
// span the sequence, and so carry a chunk's fp32 error to all those before it.
template <class Value>
struct Carried {
  Value memory, gate_total;
};

struct ChunkResult {
  Var o;  // the operator's first output
  Carried<Var> carried;
};

struct ScanPlan {
  bool transposes_state = false;  // whether the memory is the transpose of the operator's state
  Index gate_width = 0;           // 0 without a gate
  bool by_token = false;          // whether its chunks are single tokens, whatever the rounding asks for
};

// `inputs` has the chunk's rows of each tensor with tokens, and the whole of each weight.
using ChunkForward = std::function<ChunkResult(const Vars& inputs, const Carried<Var>& before)>;

// The memory starts as `initial_state` and ends as `final_state`. An operator without them passes it on.
Matrices<double> scan(const Head<double>& head, Tape& tape, const ScanPlan& plan,
                      const ChunkForward& forward);

}  // namespace fla_verify
