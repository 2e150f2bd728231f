// The steps of the recurrences' noise model, for the operators that extend it. recurrence.h has the notation.
#pragma once

#include "reference/noise/scan.h"
#include "reference/recurrences/recurrence.h"

namespace fla_verify::recurrences {

// One chunk's tokens, as rows.
struct Activated {
  Var q;        // with its scale
  Var read, x;  // the address at which the delta rule looks its error up, and the one that it writes to
  Var y, g, beta;
  double late_scale = 1;  // what q lacks of the scale
};

// The addresses as they read the memory and as they write it, and the decay between tokens.
struct Addresses {
  Var read, write, from_start;
  Decay decay;
};

// After any l2 norm, gate activation or sigmoid that the call asks for.
Activated activate(Rule rule, const Call& call, const Vars& in);

ChunkResult chunk_forward(Rule rule, const Activated& in, const Carried<Var>& before);

// U = T y - T x M^T, where `start` is the rounded memory M.
Var solve_corrections(Var T, Var x, Var y, Var start);

// The memory after the chunk has written U at x.write.
Var next_memory(const Addresses& x, Var memory, Var start, Var U, Var to_end);

// The output o, with the error of a kernel that reads each token's own write U back from the memory.
Var with_own_write_error(Rule rule, Var o, const Activated& in, Var U, Var cancelled);

}  // namespace fla_verify::recurrences
