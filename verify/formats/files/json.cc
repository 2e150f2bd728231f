#include "verify/formats/files/json.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

constexpr int kDeepestNesting = 64;

InputError not_json(const std::string& cause) {
  return {"the text is not valid JSON", cause, "mend it there, or save the file again."};
}

// The length of the string or comment that `text` starts with, or 0.
std::size_t opaque_length(std::string_view text) {
  if (text.starts_with("//")) return std::min(text.find_first_of("\r\n"), text.size());
  if (text.starts_with("/*")) return std::min(text.find("*/", 2), text.size() - 2) + 2;
  if (!text.starts_with('"')) return 0;
  std::size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

std::size_t non_finite_length(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

// Rewrites what the parser would refuse, keeping line numbers, and checks the depth.
std::string standard_form(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  std::size_t open_comma = std::string::npos;
  for (int depth = 0; !text.empty();) {
    const char c = text.front();
    std::size_t length = opaque_length(text);
    if (length > 0) {
      result += text.substr(0, length);
    } else if (length = non_finite_length(text); length > 0) {
      result += fmt::format("\"{}\"", text.substr(0, length));
    } else {
      length = 1;
      result += c;
      const bool closes = c == ']' || c == '}';
      depth += (c == '[' || c == '{') - closes;
      if (depth > kDeepestNesting)
        throw not_json(fmt::format("it nests more than {} deep.", kDeepestNesting));
      if (closes && open_comma != std::string::npos) result[open_comma] = ' ';
    }
    const bool blank = c == ' ' || c == '\t' || c == '\r' || c == '\n' || c == '/';
    if (!blank) open_comma = c == ',' ? result.size() - 1 : std::string::npos;
    text.remove_prefix(length);
  }
  return result;
}

}  // namespace

Json parse_json(std::string_view text, const Json::parser_callback_t& callback) try {
  return Json::parse(standard_form(text), callback, /*allow_exceptions=*/true, /*ignore_comments=*/true);
} catch (const Json::exception& error) {
  const std::string_view what = error.what();
  throw not_json(fmt::format("{:.200}.", what.substr(what.find("] ") + 2)));
}

std::string to_text(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string scalar_text(const Json& json) {
  return json.is_string() ? json.get<std::string>() : to_text(json);
}

Shape parse_shape(const Json& json) {
  const auto is_size = [](const Json& size) { return size.is_number_unsigned() && size.get<int64_t>() >= 0; };
  if (!json.is_array() || !std::all_of(json.begin(), json.end(), is_size)) {
    throw InputError(fmt::format("the shape is {:.80}", to_text(json)),
                     "a shape is a list of whole numbers, none negative.", "write it as in [1, 64, 4, 128].");
  }
  return json.get<Shape>();
}

}  // namespace fla_verify
