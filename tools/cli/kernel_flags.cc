#include "tools/cli/kernel_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "reference/tensor/error.h"
#include "tools/cli/progress.h"
#include "verify/text/split.h"

namespace fla_verify::cli {

std::chrono::duration<double> parse_duration(const std::string& flag, const std::string& text) {
  constexpr double kLongest = 1e8;  // seconds; clocks cannot add much more
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::vector<std::string> unit = words_of({end, text.data() + text.size()});
  const std::pair<std::string_view, double> units[] = {{"", 1},   {"s", 1},    {"ms", 1e-3},
                                                       {"m", 60}, {"min", 60}, {"h", 3600}};
  for (const auto& [name, seconds] : units) {
    if (error != std::errc() || !(number > 0) || unit.size() > 1 || name != (unit.empty() ? "" : unit[0]))
      continue;
    return std::chrono::duration<double>(std::min(number * seconds, kLongest));
  }
  throw InputError(fmt::format("{} is '{}'.", flag, text), flag + " takes a positive time, in ms, s, m or h.",
                   fmt::format("write it as in {} 90s.", flag));
}

void require_choice(const std::string& flag, const std::string& given,
                    const std::vector<std::string>& choices) {
  if (std::ranges::count(choices, given) > 0) return;
  throw InputError(fmt::format("{} has the value '{}'.", flag, given), "that is not one of its choices.",
                   suggest(given, choices));
}

void declare_precision(Flags& flags, std::string& value) {
  flags.add("--precision", value, "The rounding that the kernel is allowed: fp64, fp32, tf32, fp16 or bf16.");
}

void DeclarationFlags::declare(Flags& flags) {
  flags.add("--names", names_,
            "THEIRS=OURS: what a Python function's parameter or result is, such as decay=g; or THEIRS=none.");
  flags.add("--declare", declarations_,
            "KEY=VALUE: a declaration for a Python function, such as omit=final_state or backward=false.");
}

std::vector<std::string> DeclarationFlags::texts() const {
  std::vector<std::string> texts = declarations_;
  for (const std::string& names : names_) texts.push_back("names=" + names);
  return texts;
}

std::vector<std::string> DeclarationFlags::arguments() const {
  std::vector<std::string> words;
  for (const std::string& names : names_) words.insert(words.end(), {"--names", names});
  for (const std::string& text : declarations_) words.insert(words.end(), {"--declare", text});
  return words;
}

void KernelFlags::declare(Flags& flags) {
  flags.add("--impl", implementation_,
            "What to judge; see `list`. By default cuda if there is a GPU, else cpu.");
  declarations_.declare(flags);
  declare_precision(flags, precision_);
  flags.add("--timeout", timeout_,
            "When one call counts as a hang, such as 30s. By default it follows the size.");
}

std::optional<Precision> KernelFlags::precision() const {
  const std::optional<Precision> precision = parse_precision(precision_);
  if (!precision_.empty() && !precision)
    require_choice("--precision", precision_, {"fp64", "fp32", "tf32", "fp16", "bf16"});
  return precision;
}

WorkerSettings KernelFlags::worker() const {
  WorkerSettings worker = {.declarations = declarations_.texts(), .interrupted = interrupted};
  if (!timeout_.empty()) worker.timeout = parse_duration("--timeout", timeout_);
  return worker;
}

std::vector<std::string> KernelFlags::arguments() const {
  std::vector<std::string> words;
  const std::pair<const char*, const std::string&> values[] = {
      {"--impl", implementation_}, {"--precision", precision_}, {"--timeout", timeout_}};
  for (const auto& [flag, value] : values) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  }
  std::ranges::copy(declarations_.arguments(), std::back_inserter(words));
  return words;
}

}  // namespace fla_verify::cli
