// A report as a file.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "verify/findings/summary.h"

namespace fla_verify {

// It reads back whole; docs/file-formats.md lists its keys. The readers ignore keys that they do not know,
// and throw InputError.
std::string to_json(const Report& report);
Report parse_report(std::string_view text);
Report read_report(const std::filesystem::path& path);

// One file that loads nothing else. It leads with the verdict, and follows the reader's light or dark theme.
std::string to_html(const Report& report);

// A test suite for each kernel and a test for each case. A run that verified nothing has an error of its
// own, so that it does not show as green.
std::string to_junit(const Report& report);

// GitHub-flavoured, and short enough for a pull request or a job summary.
std::string to_markdown(const Report& report);

}  // namespace fla_verify
