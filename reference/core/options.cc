#include "reference/core/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

constexpr int64_t kLargestInteger = 4096;  // integer options are chunk and block sizes

std::string trimmed_lower(std::string_view text) {
  std::string word(text);
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  word.erase(0, word.find_first_not_of(" \t\r\n"));
  word.erase(word.find_last_not_of(" \t\r\n") + 1);
  return word;
}

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value)) return std::nullopt;
  return value;
}

}  // namespace

std::string canonical_option(const OptionSpec& spec, std::string_view text) {
  std::string word = trimmed_lower(text);
  const auto refuse = [&](const std::string& kind, const std::string& example) {
    return InputError(fmt::format("{} is '{}'.", spec.name, text),
                      fmt::format("{} takes {}.", spec.name, kind),
                      fmt::format("write it as in {}={}.", spec.name, example));
  };
  const std::optional<double> number = parse_number(word);
  switch (spec.kind) {
    case OptionKind::flag:
      if (word == "true" || word == "1") return "true";
      if (word == "false" || word == "0") return "false";
      throw refuse("true or false", "true");
    case OptionKind::real:
      if (!number) throw refuse("a finite number", spec.samples.empty() ? "0.5" : spec.samples.front());
      return fmt::format("{}", *number);
    case OptionKind::integer:
      if (number && (word == spec.default_text || std::ranges::count(spec.samples, word) > 0)) return word;
      if (!number || *number < 1 || *number > kLargestInteger || *number != std::floor(*number)) {
        throw refuse(fmt::format("a whole number from 1 to {}", kLargestInteger), "64");
      }
      return fmt::format("{}", static_cast<int64_t>(*number));
    case OptionKind::word: {
      for (const auto& [theirs, ours] : spec.synonyms) {
        if (word == theirs) return ours;
      }
      std::vector<std::string> words = spec.samples;
      if (!spec.default_text.empty()) words.insert(words.begin(), spec.default_text);
      if (const auto found = std::ranges::find(words, word, trimmed_lower); found != words.end())
        return *found;
      throw InputError(fmt::format("{} is '{}'.", spec.name, text),
                       fmt::format("{} takes one of a few words.", spec.name), suggest(word, words));
    }
    case OptionKind::dtype:
      break;
  }
  if (word.starts_with("torch.")) word.erase(0, word.find('.') + 1);
  const std::optional<DType> dtype = parse_dtype(word);
  if (spec.serving && (!dtype || !is_floating(*dtype) || dtype == DType::fp64))
    throw refuse("one of fp32, bf16, fp16, fp8_e4m3 and fp8_e5m2", "bf16");
  if (!dtype || !is_floating(*dtype) || (is_fp8(*dtype) && !spec.serving))
    throw refuse("one of fp64, fp32, fp16 and bf16", "fp32");
  return std::string(name_of(*dtype));
}

std::string describe_condition(const Operator& op, std::string_view condition) {
  const bool negated = condition.starts_with('!');
  if (negated) condition.remove_prefix(1);
  const OptionSpec* option = op.find_option(condition);
  if (option != nullptr && option->kind == OptionKind::flag) return fmt::format("{}={}", condition, !negated);
  return fmt::format("{}{}", negated ? "no " : "", condition);
}

}  // namespace fla_verify
