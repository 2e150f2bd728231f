#include "verify/explain/search.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/core/domain.h"
#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"
#include "verify/cases/edits.h"
#include "verify/execute/translated.h"
#include "verify/explain/causes.h"
#include "verify/explain/norms.h"
#include "verify/formats/conventions/descriptions.h"
#include "verify/formats/conventions/engine_presets.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int64_t kSquareTokens = 4;
constexpr double kPlausibleError = 0.05;  // squared and relative; above it the envelope is not worth its cost

// The fewest settings first. All keep the norm, which has a search of its own.
std::vector<Convention> alternatives(const Convention& tried) {
  const Norm norm = Norm::of(tried);
  auto all = filtered(tried.neighbours(), [&](const Convention& other) { return Norm::of(other) == norm; });
  const auto neighbours = std::ssize(all);
  for (const ConventionPreset& preset : convention_presets()) {
    const Convention convention = norm.applied_to(Convention::parse(preset.settings));
    if (convention != tried) add_new(all, convention);
  }
  std::stable_sort(all.begin() + neighbours, all.end(),
                   [](const Convention& a, const Convention& b) { return a.size() < b.size(); });
  return all;
}

bool fits(const Call& call, const Candidate& answer) {
  const Tensors truth = answer.results.empty() ? Tensors() : evaluate_oracle(call);
  const auto is_plausible = [&](const auto& entry) {
    const Misfit sums = misfit(call, entry.first, entry.second, truth.at(entry.first));
    return sums.square - kPlausibleError * sums.exact <= 0;
  };
  return !answer.results.empty() && std::ranges::all_of(answer.results, is_plausible) && passes(call, answer);
}

// Whether a kernel is given, or asked for, anything else in the one convention than in the other. A fault
// that comes and goes would otherwise pass in a convention that changes nothing.
bool differs(const Call& call, const Convention& a, const Convention& b) {
  const Call in_a = expressible(call, a), in_b = expressible(call, b);
  const Tensors outputs = evaluate_oracle(in_a);
  const Tensors back = read_results(in_b, spell_results(in_a, outputs, a), b);
  const auto kept = [&](const auto& entry) { return entry.second.identical(back.at(entry.first)); };
  return !std::ranges::all_of(outputs, kept);
}

// A kernel that takes heads for tokens would run off its buffers, unless there are as many of both.
Case square_case(const Case& c) {
  Case square = c;
  square.set("lengths", "").set("B", "").set("T", kSquareTokens).set("copies", "");
  set_heads(square, kSquareTokens, 1);
  return square;
}

// One case seldom tells the norms apart, so the kernel is also given rows of every length.
std::optional<Norm> measured_norm(Implementation& kernel, const RunSettings& settings, const Call& call,
                                  const Convention& tried, std::optional<Precision> precision) {
  std::vector<Observation> observations;
  for (const Call& probe : norm_probes(expressible(call, tried))) {
    const Run run = Translated(kernel, tried).run(probe, settings);
    if (run.outcome != Run::Outcome::ok || !run.memory_faults.empty()) return std::nullopt;
    observations.push_back({probe, {run.results, precision.value_or(run.precision)}});
    const Observation& first = observations.front();
    if (observations.size() == 1 && !fits(first.call, first.answer) && !fitting_norm(observations))
      return std::nullopt;  // the outputs are wrong for another reason
  }
  return observations.empty() ? std::nullopt : fitting_norm(observations);
}

}  // namespace

std::optional<Convention> fitting_convention(Implementation& kernel, const std::string& variant,
                                             const Case& c, const Convention& tried,
                                             std::optional<Precision> precision) {
  bool lost = false;  // after a crash or a hang, nothing more is tried
  const auto passes_in = [&](const Convention& convention, const Call& plain) {
    const Call call = expressible(plain, convention);
    const Run run = Translated(kernel, convention).run(call, {variant, c.layout()});
    lost |= run.outcome == Run::Outcome::crash || run.outcome == Run::Outcome::timeout;
    return run.outcome == Run::Outcome::ok && run.memory_faults.empty() &&
           fits(call, {run.results, precision.value_or(run.precision)});
  };
  const Call call = build_call(c, false);
  const bool passed = passes_in(tried, call);
  if (lost) return std::nullopt;
  if (const auto norm = measured_norm(kernel, {variant, c.layout()}, call, tried, precision))
    return norm->applied_to(tried);
  if (passed) return std::nullopt;
  for (const Convention& other : alternatives(tried)) {
    if (lost) break;
    const bool turned = other.has("head_first=true") != tried.has("head_first=true");
    if (turned && !square_case(c).valid()) continue;
    const Call probe = turned ? build_call(square_case(c), false) : call;
    const bool asked_the_same = same_arguments(spell_call(expressible(probe, tried), tried),
                                               spell_call(expressible(probe, other), other));
    const bool judged_less = probe.pooled() && other.has("padding=scratch") && !tried.has("padding=scratch");
    if (asked_the_same && !judged_less && !differs(probe, tried, other)) continue;
    if (passes_in(other, probe) && !passes_in(tried, probe)) return other;
  }
  return std::nullopt;
}

std::optional<Convention> fitting_convention(const Call& read, const Candidate& answer,
                                             const Convention& tried) {
  const Call forward = spell_call(read.forward_only(), tried);
  Tensors outputs = answer.results;
  std::erase_if(outputs, [&](const auto& entry) { return forward.find_field(entry.first) == nullptr; });
  if (outputs.empty() || fits(read.forward_only(), {outputs, answer.precision})) return std::nullopt;
  if (const auto norm = fitting_norm({{read.forward_only(), {outputs, answer.precision}}}))
    return norm->applied_to(tried);
  outputs = spell_results(read, outputs, tried);
  for (const Convention& other : alternatives(tried)) {
    try {
      Options options = forward.options();
      if (other.has("scale=folded") != tried.has("scale=folded")) options.erase(scale_option().name);
      const Call reread(kernel_description(forward.op(), other), forward.tensors(), options);
      const auto has_shape = [&](const auto& entry) {
        return reread.find_field(entry.first)->shape == entry.second.shape();
      };
      if (!std::ranges::all_of(outputs, has_shape)) continue;
      const Call call = read_spelled_call(reread, other);
      if (!domain_error(call) && fits(call, {read_results(call, outputs, other), answer.precision}))
        return other;
    } catch (const InputError&) {
      continue;  // the shapes rule it out
    }
  }
  return std::nullopt;
}

std::string with_convention(const std::string& cause, const Convention& fitting, const Convention& tried) {
  const std::string advice = "its outputs pass with --convention " + convention_argument(fitting, tried);
  if (const Norm norm = Norm::of(fitting); norm != Norm::of(tried))
    return fmt::format("it matches with {}; {}", norm.description(), advice);
  if (cause.starts_with("it matches")) return cause + "; " + advice;
  std::vector<std::string> changes;
  for (const ConventionSetting& setting : convention_settings()) {
    const std::string value = fitting.value(setting.key);
    if (value == tried.value(setting.key)) continue;
    changes.push_back(std::ranges::find(setting.values, value, &ConventionSetting::Value::name)->meaning);
  }
  return fmt::format("it matches if {}; {}", fmt::join(changes, " and "), advice);
}

}  // namespace fla_verify
