// Flags that a kernel ran with and that its dump leaves out, such as the l2 norm of q and k.
#pragma once

#include <string>
#include <vector>

#include "verify/formats/files/case_file.h"

namespace fla_verify {

// The flags that activate or normalise an input and that are off in the call, but with which the stored
// output is close to the exact one. Empty unless it is far off without them. Values that are not finite do
// not count.
std::vector<std::string> flags_shown_by_output(const CaseFile& file);

// What a kernel does under these flags: "normalised q and k".
std::string describe_flags(const Operator& op, const std::vector<std::string>& flags);

}  // namespace fla_verify
