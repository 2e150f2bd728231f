// Parts of a stored call that are calls themselves, with those of its results that remain answers to them.
#pragma once

#include <cstdint>

#include "verify/formats/files/case_file.h"

namespace fla_verify {

// The head group that holds wide head `head`.
CaseFile cut_group(const CaseFile& file, int64_t head);

// One sequence, as a plain call with B = 1: neither packed nor pooled, and with no tree of drafts. A place in
// no sequence, -1, gives the first.
CaseFile cut_sequence(const CaseFile& file, int64_t sequence);

// Tokens [begin, end) of such a call. Where the operator has a state, the tokens before are replaced by the
// exact state that they leave, and those after by the exact cotangent that they send back. Where it has
// none, the part starts at token 0 whatever `begin` is, and has no gradients unless it is the whole.
CaseFile cut_tokens(const CaseFile& file, int64_t begin, int64_t end);

// The output that a next call resumes from, or null.
const OutputSpec* carried_state(const Operator& op);

}  // namespace fla_verify
