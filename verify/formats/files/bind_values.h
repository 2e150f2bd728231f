// The part of binding that concerns a dump's scalars: its operator, its options and its layout flags.
#pragma once

#include <string>
#include <vector>

#include "verify/formats/files/binding.h"

namespace fla_verify {

// The value that the reader of pickles leaves in place of an object that it skips.
inline constexpr std::string_view kSkipped = "<skipped>";

bool is_none(std::string_view text);  // as Python or JSON spell it

// A case file's metadata for this dump, with "head_first", "state_v_first" and "use_gate_in_kernel" where
// they are stated.
Metadata bind_values(const Operator& op, const Dump& dump, const BindSettings& settings,
                     std::vector<std::string>& notes);

// Moves scalar tensors that name an option to the values, and lists that name an input to the tensors: each
// format can hold only one of the two.
Dump sort_scalars(const Operator& op, Dump dump);

std::string quoted_list(const std::vector<std::string>& names);  // "'a', 'b' and 12 more"

}  // namespace fla_verify
