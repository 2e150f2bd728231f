// The setting `padding`. Under `zero` and `scratch`, slot 0 of a pool belongs to no sequence.
#pragma once

#include "reference/core/call.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

bool holds_slots(const InputSpec& input);
bool uses_reserved_slot(const Call& call, const Convention& convention);

// Every slot moves up by one. The new slot 0 repeats the old one, so that a kernel which takes it for live is
// seen to change it.
Call with_spare_slot(const Call& call);

// The call's tensors, with the convention's index for padding in place of ours, and the reverse.
Tensors spell_slots(const Call& call, const Convention& convention);
Tensors read_slots(const Call& spelled, const Convention& convention);

// The results with slot 0 as it was before the call, if padding may have been stored there.
Tensors without_scratch(const Call& call, Tensors results, const Convention& convention);

}  // namespace fla_verify
