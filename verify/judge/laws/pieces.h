// Cuts pieces out of a call to make other calls, and puts their results back.
#pragma once

#include <vector>

#include "reference/core/call.h"

namespace fla_verify {

// What these token ranges, and their states, have of one tensor.
Tensor part_of(const Field& field, const Tensor& tensor, const std::vector<Sequence>& pieces);

// A call of these token ranges, each with its state. One range gives a plain call with B = 1. With
// `packed`, which the call must be, they lie one after another behind offsets, in as many tokens as it has.
Call call_of_pieces(const Call& call, const std::vector<Sequence>& pieces, bool packed = false);

// Writes the results of call_of_pieces(call, pieces) to where they belong among `whole`, the results of
// `call`. Those with neither tokens nor states are sums over all sequences, and are left alone.
void put_back(const Call& call, const std::vector<Sequence>& pieces, const Tensors& results, Tensors& whole);

// `count` copies of a call in one: more batch entries or, if it is packed, more sequences. It needs the axis
// B.
Call repeat_call(const Call& call, int64_t count);

// One copy's part of the results of repeat_call(call, count).
Tensors results_of_copy(const Call& call, const Tensors& results, int64_t count, int64_t copy);

}  // namespace fla_verify
