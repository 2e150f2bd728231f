#include "verify/text/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "verify/text/lists.h"

namespace fla_verify {
namespace {

bool is_continuation(char c) { return (static_cast<unsigned char>(c) & 0xc0) == 0x80; }

bool is_safe(char32_t c) {
  const bool control = c < 0x20 || (c >= 0x7f && c < 0xa0);
  const bool directional = (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
  const bool illegal = (c >= 0xd800 && c < 0xe000) || c == 0xfffe || c == 0xffff || c > 0x10ffff;
  return !control && !directional && !illegal;
}

// The length of the character that `text` starts with, or 0 if it is not safe to show.
std::size_t safe_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const std::size_t length = std::countl_one(lead);
  if (length == 0) return is_safe(lead) ? 1 : 0;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t c = lead & (0x7f >> length);
  for (const char next : text.substr(1, length - 1)) {
    if (!is_continuation(next)) return 0;
    c = c << 6 | (next & 0x3f);
  }
  const char32_t least = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
  return c >= least && is_safe(c) ? length : 0;
}

}  // namespace

std::string shell_quote(std::string_view word) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:,@%=";
  if (!word.empty() && word.front() != '=' && word.find_first_not_of(kPlain) == std::string_view::npos) {
    return std::string(word);
  }
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

std::string shell_command(const std::vector<std::string>& words) {
  return joined(mapped(words, shell_quote), " ");
}

std::string printable(std::string_view text, bool keep_newlines) {
  std::string result;
  while (!text.empty()) {
    const char c = text.front();
    const std::size_t length = safe_length(text);
    if (length > 0) {
      result += text.substr(0, length);
    } else if (c == '\n') {
      result += keep_newlines ? "\n" : "\\n";
    } else if (c == '\t') {
      result += keep_newlines ? "    " : "\\t";
    } else if (!keep_newlines || !text.starts_with("\r\n")) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

std::string escape_markup(std::string_view text) {
  static const std::map<char, std::string> kEntities{
      {'&', "&amp;"}, {'<', "&lt;"}, {'>', "&gt;"}, {'"', "&quot;"}, {'\'', "&#39;"}};
  std::string result;
  for (const char c : printable(text, /*keep_newlines=*/true))
    result += kEntities.contains(c) ? kEntities.at(c) : std::string(1, c);
  return result;
}

std::size_t display_width(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

std::vector<std::string> split_lines(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of("\r\n"), text.size());
    lines.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
  }
  return lines;
}

std::string join_words(const std::vector<std::string>& words) {
  if (words.size() < 2) return words.empty() ? "" : words.front();
  return fmt::format("{} and {}", fmt::join(words.begin(), words.end() - 1, ", "), words.back());
}

std::string quoted_list(const std::vector<std::string>& names) {
  constexpr std::size_t kNamesListed = 12;
  const auto end = names.begin() + static_cast<std::ptrdiff_t>(std::min(names.size(), kNamesListed));
  const std::string more = end == names.end() ? "" : fmt::format(" and {} more", names.end() - end);
  return fmt::format("'{}'{}", fmt::join(names.begin(), end, "', '"), more);
}

std::string with_commas(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > (number < 0 ? 1 : 0); at -= 3)
    digits.insert(digits.begin() + at, ',');
  return digits;
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

std::string format_ratio(double ratio) {
  if (!std::isfinite(ratio)) return "∞";
  if (std::abs(ratio) >= 1e5) return fmt::format("{:.1e}", ratio);
  if (ratio >= 10) return with_commas(std::llround(ratio));
  return fmt::format("{:.{}f}", ratio, ratio < 2 ? 2 : 1);
}

std::string format_share(double share) {
  return share >= 1 ? "100%" : fmt::format("{:.1f}%", std::min(share * 100, 99.9));
}

}  // namespace fla_verify
