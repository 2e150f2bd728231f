// The two forms of a report that CI systems show.
#pragma once

#include <string>

#include "verify/findings/report.h"

namespace fla_verify {

// A test suite for each kernel and a test for each case. A run that verified nothing has an error of its
// own, so that it does not show as green.
std::string to_junit(const Report& report);

// GitHub-flavoured, and short enough for a pull request or a job summary.
std::string to_markdown(const Report& report);

}  // namespace fla_verify
