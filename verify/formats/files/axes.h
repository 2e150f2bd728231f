// The part of binding that concerns the order of axes.
#pragma once

#include "verify/formats/files/binding.h"

namespace fla_verify {

inline constexpr const char* kHeadFirst = "head_first";       // [B, heads, T, dim]
inline constexpr const char* kStateVFirst = "state_v_first";  // [N, heads, V, K]

// Brings the tensors to the description's axes, by those two metadata keys, which it removes, or else by
// their shapes. A case file is taken as it is whenever its shapes agree.
void restore_axes(Bound& bound, bool case_file);

// The axes of an operator's tensor with this rank; empty if it cannot have that rank.
std::vector<std::string> axes_of(const Operator& op, std::string_view tensor, int rank);

}  // namespace fla_verify
