#include "tools/cli/shared_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "reference/tensor/error.h"
#include "tools/cli/progress.h"
#include "verify/formats/conventions/engine_presets.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify::cli {

std::chrono::duration<double> parse_duration(const std::string& flag, const std::string& text) {
  constexpr double kLongest = 1e8;  // seconds; clocks cannot add much more
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::vector<std::string> unit = words_of({end, text.data() + text.size()});
  const std::map<Words, double> units = {{{}, 1},     {{"s"}, 1},    {{"ms"}, 1e-3},
                                         {{"m"}, 60}, {{"min"}, 60}, {{"h"}, 3600}};
  if (error == std::errc() && number > 0 && units.contains(unit))
    return std::chrono::duration<double>(std::min(number * units.at(unit), kLongest));
  throw InputError(fmt::format("{} is '{}'.", flag, text), flag + " takes a positive time, in ms, s, m or h.",
                   fmt::format("write it as in {} 90s.", flag));
}

void require_choice(const std::string& flag, const std::string& given, const Words& choices) {
  if (contains(choices, given)) return;
  throw InputError(fmt::format("{} has the value '{}'.", flag, given), "that is not one of its choices.",
                   suggest(given, choices));
}

std::vector<const Operator*> named_operators(const Arguments& arguments, std::vector<const Operator*> first) {
  for (const std::string& name : arguments.list(kOperators)) add_new(first, &find_operator(name));
  return first;
}

std::vector<Case> given_cases(const Arguments& arguments) {
  return mapped(arguments.list(kCase), Case::parse);
}

std::optional<Precision> given_precision(const Arguments& arguments) {
  const std::optional<Precision> precision = parse_precision(arguments.text(kPrecision));
  if (arguments.has(kPrecision) && !precision)
    require_choice(kPrecision.name, arguments.text(kPrecision), {"fp64", "fp32", "tf32", "fp16", "bf16"});
  return precision;
}

int given_jobs(const Arguments& arguments, int absent) {
  constexpr int64_t kMost = 1024;
  return static_cast<int>(std::min(arguments.number(kJobs).value_or(absent), kMost));
}

WorkerSettings worker_settings(const Arguments& arguments, Words operators) {
  WorkerSettings worker = {.operators = std::move(operators),
                           .declarations = arguments.list(kDeclare),
                           .interrupted = interrupted};
  for (const std::string& names : arguments.list(kNames)) worker.declarations.push_back("names=" + names);
  if (const auto preset = engine_preset(Convention::parse(arguments.text(kConvention))))
    worker.declarations.push_back("preset=" + *preset);
  if (arguments.has(kTimeout)) worker.timeout = parse_duration(kTimeout.name, arguments.text(kTimeout));
  return worker;
}

}  // namespace fla_verify::cli
