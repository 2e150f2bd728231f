// Wording and quoting that every report format shares. Whatever a user or a kernel wrote stays text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

// One word of a POSIX shell command, quoted only if it needs to be.
std::string shell_quote(std::string_view word);
std::string shell_command(const std::vector<std::string>& words);

// Spells out control characters, marks that reverse the text's direction, and bytes that are not UTF-8, as
// in "\x1b". Newlines are kept only on request.
std::string printable(std::string_view text, bool keep_newlines = false);

// For the text and attributes of HTML and XML.
std::string escape_markup(std::string_view text);

std::size_t display_width(std::string_view text);                // in characters
std::vector<std::string> split_lines(std::string_view text);     // at LF, CRLF or CR; no empty last line
std::string join_words(const std::vector<std::string>& words);   // "a, b and c"
std::string quoted_list(const std::vector<std::string>& names);  // "'a', 'b' and 12 more"
std::string with_commas(int64_t number);                         // "12,500"
std::string counted(int64_t count, std::string_view noun);       // "1 case", "2,000 cases"
std::string format_ratio(double ratio);                          // "0.31", "4.2", "31", "2.5e+07"
std::string format_share(double share);                          // "97.3%"; "100%" only for all

}  // namespace fla_verify
