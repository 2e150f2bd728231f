#include "tools/cli/judging.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "tools/cli/progress.h"
#include "tools/cli/watchdog.h"
#include "verify/check/models.h"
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

}  // namespace

void Judging::declare(Flags& flags) {
  flags.add("OP", operators_, "Operators; by default all that the implementation has.");
  kernel_.declare(flags);
  flags.add(
      "--convention", convention_,
      "How the kernel spells its arguments: a preset, KEY=VALUE settings, or both; see `list conventions`.");
  flags.add("--model", model_,
            "Use a model's shapes and gate range; see `list models`. NAME/8 takes an eighth of its heads.");
  flags.add("--forward-only", forward_only_, "Leave the gradients out.");
  flags.add("--set", fixed_, "KEY=VALUE that every case gets, such as dtype=fp16.");
  flags.add(
      "--limit", limits_,
      "What the kernel takes, such as K=64,128 or 'T<=1' or without=cu_seqlens. Cases are built inside it.");
  flags.add("--extreme", extreme_, "Include gates down to -inf, and junk in elements that must not be read.");
  flags.add("--laws", laws_, "Only these laws, separated by commas, or none.");
  flags.add("--laws-only", laws_only_, "Check the laws without the oracle: for cases of full model size.");
  flags.add("--known", known_, "A file of case lines that are expected to fail.");
  flags.add("--no-shrink", no_shrink_, "Report failures as they are found.");
  flags.add("--fail-fast", fail_fast_, "Stop at the first failure.");
  flags.add("-j,--jobs", jobs_,
            "Workers at once, spread over the GPUs; 0 for one a core. By default at most 8.");
  flags.add("--sanitize", sanitize_, "Run the worker under compute-sanitizer.");
  flags.add("--sanitizer-tool", sanitizer_tool_,
            "Its tool: memcheck (the default), racecheck, synccheck or initcheck.");
  output_.declare(flags);
}

Opener Judging::prepare(RunPlan& plan) const {
  for (const std::string& name : operators_) {
    const Operator* op = &find_operator(name);
    if (std::ranges::count(plan.operators, op) == 0) plan.operators.push_back(op);
  }
  plan.check = {.gradients = !forward_only_, .oracle = !laws_only_, .precision = kernel_.precision()};
  plan.check.limits = limits_;
  if (!laws_.empty()) plan.check.laws = parse_laws(laws_);
  plan.space = {.extreme = extreme_, .fixed = parse_fixed(fixed_)};
  plan.check.convention = Convention::parse(convention_);
  if (!model_.empty()) use_model(model_, plan);
  plan.triage = {.shrink = !no_shrink_, .replay_flags = replay_flags(), .interrupted = interrupted};
  plan.stop_at_first = fail_fast_;
  if (jobs_) plan.jobs = static_cast<int>(std::min(*jobs_, kMostJobs));
  if (!known_.empty()) plan.known = read_case_list(known_);
  Output::Inputs inputs = {.implementations = {kernel_.implementation()}};
  if (!known_.empty()) inputs.files.emplace_back(known_);
  output_.check(inputs);

  WorkerSettings worker = kernel_.worker();
  for (const Operator* op : plan.operators) worker.operators.push_back(op->name);
  if (sanitize_ || !sanitizer_tool_.empty()) {
    worker.sanitizer = sanitizer_tool_.empty() ? "memcheck" : sanitizer_tool_;
    require_choice("--sanitizer-tool", worker.sanitizer, {"memcheck", "racecheck", "synccheck", "initcheck"});
  }
  plan.on_case = Progress();
  catch_interrupts();
  return opener_of(kernel_.implementation(), worker);
}

std::vector<std::string> Judging::replay_flags() const {
  std::vector<std::string> words = kernel_.arguments();
  if (!sanitizer_tool_.empty()) words.insert(words.end(), {"--sanitizer-tool", sanitizer_tool_});
  for (const std::string& limit : limits_) words.insert(words.end(), {"--limit", limit});
  if (forward_only_) words.emplace_back("--forward-only");
  if (sanitize_) words.emplace_back("--sanitize");
  return words;
}

std::vector<std::string> Judging::arguments() const {
  std::vector<std::string> words = operators_;
  std::ranges::copy(replay_flags(), std::back_inserter(words));
  std::vector<std::pair<const char*, std::string>> values{{"--convention", convention_},
                                                          {"--model", model_},
                                                          {"--laws", laws_},
                                                          {"--known", known_},
                                                          {"--jobs", jobs_ ? std::to_string(*jobs_) : ""}};
  for (const std::string& setting : fixed_) values.emplace_back("--set", setting);
  for (const auto& [flag, value] : values) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  }
  for (const auto& [flag, given] : {std::pair{"--extreme", extreme_},
                                    {"--laws-only", laws_only_},
                                    {"--no-shrink", no_shrink_},
                                    {"--fail-fast", fail_fast_}}) {
    if (given) words.emplace_back(flag);
  }
  return words;
}

int Judging::finish_watched(const std::string& command, RunPlan& plan,
                            const std::function<Report()>& run) const {
  Report blank = start_report(command);
  blank.implementation = kernel_.implementation();
  return finish(
      run_watched(plan, run, std::move(blank), [this](Report report) { return finish(std::move(report)); }));
}

int Judging::finish(Report report) const {
  Progress::clear();
  if (kernel_.implementation().empty() && report.implementation == "cpu") {
    report.notes.emplace_back(
        "No CUDA kernel ran: there is no supported GPU, or this build has no kernels. "
        "The cpu implementation was judged in their place.");
  }
  return output_.emit(std::move(report));
}

}  // namespace fla_verify::cli
