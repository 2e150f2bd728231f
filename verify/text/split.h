// Small tools for lines of text as people type and save them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

// Empty text has no parts.
std::vector<std::string> split(std::string_view text, char separator);

// The words of a case line. A byte-order mark, a `#` comment, tabs, no-break spaces, and spaces around `=`
// or `,` make no difference.
std::vector<std::string> words_of(std::string_view line);

}  // namespace fla_verify
