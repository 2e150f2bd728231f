#pragma once

#include <string>

#include "verify/findings/report.h"

namespace fla_verify {

// One file that loads nothing else. It leads with the verdict, and follows the reader's light or dark theme.
std::string to_html(const Report& report);

}  // namespace fla_verify
