// A report as plain text: failures first, then the summary, then the verdict, where the eye lands.
#pragma once

#include <string>

#include "verify/findings/summary.h"

namespace fla_verify {

std::string to_terminal(const Report& report, bool colour = false);

// Its parts, each ending in a newline.
std::string to_terminal(const Fault& fault, bool colour = false);
std::string to_terminal(const Table& table);
std::string to_terminal(const Facts& facts);

}  // namespace fla_verify
