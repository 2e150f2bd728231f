// Small tools for lines of text as people type and save them.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

// Empty text has no parts.
std::vector<std::string> split(std::string_view text, char separator);

// The words of a case line. A byte-order mark, a `#` comment, tabs, no-break spaces, and spaces around `=`
// or `,` make no difference.
std::vector<std::string> words_of(std::string_view line);

std::string trimmed(std::string_view text);
std::string lowered(std::string_view text);

// None unless all of the text is a number of that type.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

}  // namespace fla_verify
