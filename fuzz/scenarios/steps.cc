#include "fuzz/scenarios/steps.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify::scenarios {
namespace {

using Kind = Step::Kind;

constexpr int64_t kLongestPrefill = 8192;
const std::vector<std::string> kKindNames{"admit", "resume", "evict", "prefill", "decode", "draft", "tree"};

std::string row_text(const Step& step, const Row& row) {
  if (row.seat == kPadding) return "-";
  if (step.has_drafts()) return fmt::format("{}:{}/{}", row.seat, row.tokens, row.accepted);
  return step.kind == Kind::prefill ? fmt::format("{}:{}", row.seat, row.tokens) : std::to_string(row.seat);
}

Row parse_row(const Step& step, const std::string& word) {
  if (word == "-" && step.kind > Kind::prefill) return {kPadding};
  std::string spaced = word;
  std::ranges::replace(spaced, '/', ':');
  std::vector<int> numbers = mapped(
      split(spaced, ':'), [](const std::string& part) { return parse_number<int>(part).value_or(-1); });
  numbers.resize(3, 1);
  const Row row{numbers[0], numbers[1], numbers[2]};
  const int64_t most = step.has_drafts() ? kMostDrafts : kLongestPrefill;
  if (row_text(step, row) == word && row.seat >= 0 && row.seat < kSeats && row.tokens >= 1 &&
      row.tokens <= most && row.accepted >= 0 && row.accepted <= row.tokens)
    return row;
  throw InputError(fmt::format("'{}' is no request of such a step.", word),
                   fmt::format("seats go from 0 to {}; a prefill has 1 to {} tokens, and a draft 1 to {}.",
                               kSeats - 1, kLongestPrefill, kMostDrafts),
                   fmt::format("write it as in '{} {}'.", name_of(step.kind), row_text(step, {0, 3, 2})));
}

Step parse_step(const std::vector<std::string>& words, const Schedule& schedule) {
  const auto name = std::ranges::find(kKindNames, words.front());
  if (name == kKindNames.end())
    throw InputError("it is not known.", "no step has that name.", suggest(words.front(), kKindNames));
  Step step{static_cast<Kind>(name - kKindNames.begin())};
  for (const std::string& word : std::span(words).subspan(1)) step.rows.push_back(parse_row(step, word));
  if (!step.rows.empty() && schedule.allowed_part(step).rows == step.rows) return step;
  throw InputError(
      "it cannot come here.",
      "a step names each of its requests once. A request is admitted to a free seat, and has a prefill "
      "before it decodes; `resume` needs an earlier prefill.",
      "start as in 'admit 0; prefill 0:5; decode 0'.");
}

}  // namespace

std::string_view name_of(Kind kind) { return kKindNames[static_cast<size_t>(kind)]; }

std::string to_text(const Steps& steps) {
  return joined(mapped(steps,
                       [](const Step& step) {
                         const auto rows =
                             mapped(step.rows, [&](const Row& row) { return row_text(step, row); });
                         return fmt::format("{} {}", name_of(step.kind), fmt::join(rows, " "));
                       }),
                "; ");
}

Steps parse_steps(std::string_view text) {
  Steps steps;
  Schedule schedule;
  for (const std::string& part : split(text, ';')) {
    if (words_of(part).empty()) continue;
    try {
      schedule.apply(steps.emplace_back(parse_step(words_of(part), schedule)));
    } catch (const InputError& error) {
      throw error.within(fmt::format("the step '{}'", trimmed(part)));
    }
  }
  if (std::ranges::any_of(steps, &Step::calls_kernel)) return steps;
  throw InputError("the steps call no kernel.", "nothing would be judged.",
                   "write them as in 'admit 0; prefill 0:5; decode 0'.");
}

bool Schedule::allows(Kind kind, int seat) const {
  if (seat == kPadding) return kind > Kind::prefill;
  if (kind == Kind::admit || kind == Kind::resume)
    return seats_[seat] == Seat::free && (kind == Kind::admit || has_prefix_);
  return kind > Kind::prefill ? seats_[seat] == Seat::running : seats_[seat] != Seat::free;
}

Step Schedule::allowed_part(const Step& step) const {
  std::vector<Row> rows;
  for (const Row& row : step.rows) {
    if (allows(step.kind, row.seat) && (row.seat == kPadding || !contains(rows, row.seat, &Row::seat)))
      rows.push_back(row);
  }
  if (std::ranges::count(rows, kPadding, &Row::seat) == std::ssize(rows)) rows.clear();
  return {step.kind, rows};
}

void Schedule::apply(const Step& step) {
  for (const Row& row : allowed_part(step).rows) {
    if (row.seat == kPadding) continue;
    seats_[row.seat] =
        step.kind == Kind::evict ? Seat::free : (step.calls_kernel() ? Seat::running : Seat::waiting);
    has_prefix_ |= step.kind == Kind::prefill;
  }
}

}  // namespace fla_verify::scenarios
