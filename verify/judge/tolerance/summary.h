// Joins the head groups' verdicts on one result into one, and says where it is wrong.
#pragma once

#include <span>

#include "verify/judge/tolerance/group.h"

namespace fla_verify::tolerance {

// `groups` holds one verdict for each narrow head, in order.
TensorVerdict summarize(const Call& call, const Field& field, std::span<const GroupVerdict> groups);

// Fails the verdict if `result` is a state pool and a slot that no sequence uses differs from the input's.
void check_idle_slots(const Call& call, const Field& field, const Tensor& result, TensorVerdict& verdict);

// Fails the verdict if `result` is a gradient that is not zero for some token past the last offset.
void check_padding(const Call& call, const Field& field, const Tensor& result, TensorVerdict& verdict);

}  // namespace fla_verify::tolerance
