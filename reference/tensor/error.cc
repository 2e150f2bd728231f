#include "reference/tensor/error.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

namespace fla_verify {
namespace {

// Levenshtein distance, ignoring case.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char x : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const bool same = std::tolower(x) == std::tolower(static_cast<unsigned char>(b[j - 1]));
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (same ? 0 : 1)}));
    }
  }
  return row.back();
}

std::string sentence(const std::string& text) {
  return text.ends_with('.') || text.ends_with('?') ? text : text + '.';
}

}  // namespace

InputError::InputError(std::string problem, std::string cause, std::string fix)
    : std::runtime_error(
          fmt::format("{}\n  cause: {}\n  fix:   {}", sentence(problem), sentence(cause), sentence(fix))),
      problem_(std::move(problem)),
      cause_(std::move(cause)),
      fix_(std::move(fix)) {}

InputError InputError::within(std::string_view place) const {
  return {fmt::format("{}: {}", place, problem_), cause_, fix_};
}

std::string suggest(std::string_view given, const std::vector<std::string>& choices) {
  if (choices.empty()) return "leave it out: there are no choices here.";
  const std::string list = fmt::format("{}", fmt::join(choices, ", "));
  const auto distance = [&](const std::string& choice) { return edit_distance(given, choice); };
  const std::string& nearest = *std::ranges::min_element(choices, {}, distance);
  if (distance(nearest) <= given.size() / 3) {
    return fmt::format("did you mean '{}'? The choices are {}.", nearest, list);
  }
  return fmt::format("use one of {}.", list);
}

}  // namespace fla_verify
