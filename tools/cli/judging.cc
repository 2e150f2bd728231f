#include "tools/cli/judging.h"

#include <fmt/format.h>

#include "reference/tensor/error.h"
#include "tools/cli/progress.h"
#include "verify/check/checker/configurations.h"
#include "verify/check/large.h"
#include "verify/check/models.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify::cli {
namespace {

std::vector<std::string> parse_laws(const std::string& text) {
  std::vector<std::string> choices = law_names(), laws = split(text, ',');
  choices.emplace_back("none");
  for (const std::string& law : laws) require_choice("--laws", law, choices);
  return laws;
}

std::vector<std::pair<std::string, std::string>> parse_fixed(const std::vector<std::string>& settings) {
  std::vector<std::pair<std::string, std::string>> fixed;
  for (const std::string& setting : settings) {
    for (const std::string& word : words_of(setting)) {
      const std::vector<std::string> parts = split(word, '=');
      if (parts.size() != 2 || parts[1].empty()) {
        throw InputError(fmt::format("--set has the value '{}'.", word),
                         "it takes KEY=VALUE, as in a case line.", "write it as in --set dtype=fp16.");
      }
      fixed.emplace_back(parts[0], parts[1]);
    }
  }
  return fixed;
}

// Those that a failure's replay command needs.
Flags replayed_flags() {
  Flags flags = kKernelFlags;
  flags.insert(flags.end(), {kSanitizerTool, kLimit, kForwardOnly, kSanitize});
  return flags;
}

}  // namespace

Flags judging_flags() {
  Flags flags = replayed_flags();
  flags.insert(flags.begin(), kOperators);
  flags.insert(flags.end(), {kConvention, kModel, kLaws, kKnown, kJobs, kSet, kExtreme, kLawsOnly, kNoShrink,
                             kFailFast, kLarge, kAutotune});
  return flags;
}

Opener prepare_judging(const Arguments& arguments, RunPlan& plan) {
  plan.operators = named_operators(arguments, plan.operators);
  plan.check = {.gradients = !arguments.has(kForwardOnly),
                .oracle = !arguments.has(kLawsOnly),
                .precision = given_precision(arguments)};
  plan.check.limits = arguments.list(kLimit);
  plan.check.autotune = arguments.text(kAutotune);
  if (arguments.has(kAutotune) && !names_configuration(plan.check.autotune))
    require_choice(kAutotune.name, plan.check.autotune, {kEach, kSpread, kTuned, kFirst});
  if (arguments.text(kLarge) != "0")
    plan.large =
        arguments.has(kLarge) ? parse_duration(kLarge.name, arguments.text(kLarge)) : default_large_time();
  if (arguments.has(kLaws)) plan.check.laws = parse_laws(arguments.text(kLaws));
  plan.space = {.extreme = arguments.has(kExtreme), .fixed = parse_fixed(arguments.list(kSet))};
  plan.check.convention = Convention::parse(arguments.text(kConvention));
  if (arguments.has(kModel)) use_model(arguments.text(kModel), plan);
  plan.triage = {.shrink = !arguments.has(kNoShrink),
                 .replay_flags = arguments.repeat(replayed_flags()),
                 .interrupted = interrupted};
  plan.stop_at_first = arguments.has(kFailFast);
  if (arguments.has(kJobs)) plan.jobs = given_jobs(arguments, 0);
  const Words known = arguments.list(kKnown);
  if (!known.empty()) plan.known = read_case_list(known.front());
  Output(arguments).check({known.begin(), known.end()});

  WorkerSettings worker = worker_settings(arguments, mapped(plan.operators, &Operator::name));
  if (arguments.has(kSanitize) || arguments.has(kSanitizerTool)) {
    worker.sanitizer = arguments.text(kSanitizerTool, "memcheck");
    require_choice(kSanitizerTool.name, worker.sanitizer,
                   {"memcheck", "racecheck", "synccheck", "initcheck"});
  }
  const auto progress = std::make_shared<Progress>();
  plan.on_case = std::bind_front(&Progress::judged, progress);
  worker.on_compiling = std::bind_front(&Progress::compiling, progress);
  catch_interrupts();
  return opener_of(arguments.text(kImpl), worker);
}

int finish_watched(const Arguments& arguments, RunPlan& plan, const std::function<Report()>& run) {
  Report blank = start_report(arguments.command);
  blank.implementation = arguments.text(kImpl);
  const auto finish = [&](Report report) { return finish_judging(arguments, std::move(report)); };
  return finish(run_watched(plan, run, std::move(blank), finish));
}

int finish_judging(const Arguments& arguments, Report report) {
  Progress::clear();
  if (!arguments.has(kImpl) && report.implementation == "cpu") {
    report.notes.emplace_back(
        "No CUDA kernel ran: there is no supported GPU, or this build has no kernels for what was asked. "
        "The cpu implementation was judged in their place.");
  }
  const auto is_left_out = [&](const Operator* op) { return !contains(report.operators, op->name); };
  const Words left_out = mapped(filtered(operators(), is_left_out), &Operator::name);
  const bool unnamed = !arguments.has(kOperators) && !arguments.has(kCase) && !arguments.has(kModel);
  if (unnamed && report.implementation == "cuda" && !left_out.empty()) {
    report.notes.push_back("These operators have no CUDA kernel, and were not judged: " +
                           joined(left_out, ", ") + ". Give your own kernel for one with --impl.");
  }
  return Output(arguments).emit(std::move(report));
}

}  // namespace fla_verify::cli
