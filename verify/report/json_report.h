// The JSON report, which reads back whole. docs/file-formats.md lists its keys.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "verify/findings/report.h"

namespace fla_verify {

std::string to_json(const Report& report);

// One case on one line, with no newline: for results that are saved as they arrive.
std::string to_json_line(const CaseReport& report);

// These throw InputError. Keys that they do not know are ignored.
Report parse_report(std::string_view text);
Report read_report(const std::filesystem::path& path);
CaseReport parse_case_report(std::string_view line);

}  // namespace fla_verify
