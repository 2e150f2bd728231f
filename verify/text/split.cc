#include "verify/text/split.h"

#include <algorithm>
#include <cctype>

namespace fla_verify {

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  if (!text.empty()) parts.emplace_back();
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

std::vector<std::string> words_of(std::string_view line) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF", kNoBreakSpace = "\xC2\xA0";
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  line = line.substr(0, line.find('#'));

  const auto joins = [](char c) { return c == '=' || c == ','; };
  std::vector<std::string> words;
  bool after_space = true;
  for (size_t i = 0; i < line.size(); ++i) {
    const bool no_break = line.substr(i).starts_with(kNoBreakSpace);
    if (no_break || std::isspace(static_cast<unsigned char>(line[i])) != 0) {
      i += no_break ? 1 : 0;
      after_space = true;
      continue;
    }
    if (words.empty() || (after_space && !joins(line[i]) && !joins(words.back().back())))
      words.emplace_back();
    words.back() += line[i];
    after_space = false;
  }
  return words;
}

std::string trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kBlank) + 1));
}

std::string lowered(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

}  // namespace fla_verify
