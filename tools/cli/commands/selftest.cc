#include "fuzz/selftest/selftest.h"

#include <fmt/format.h>

#include <chrono>

#include "reference/tensor/error.h"
#include "tools/cli/output.h"
#include "tools/cli/progress.h"
#include "tools/cli/shared_flags.h"
#include "verify/execute/device/gpu.h"
#include "verify/execute/implementation.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify::cli {
namespace {

constexpr int64_t kMostSeeds = 1000, kMostCases = 1'000'000;

// A list separated by commas, without repeats. "none" is the empty list.
std::vector<std::string> names_in(const std::string& text) {
  std::vector<std::string> names;
  for (const std::string& name : split(text, ',')) {
    if (name != "none" && !name.empty()) add_new(names, name);
  }
  return names;
}

std::vector<std::string> kinds_for_this_machine() {
  std::vector<std::string> kinds = mutant_kinds();
  if (kinds.empty())
    throw Unavailable("this installation has no mutants; build the target fla_verify_mutants");
  if (gpu_count() == 0)
    std::erase_if(kinds, [](const std::string& kind) { return kind.starts_with("cuda-"); });
  return kinds;
}

int64_t at_most(const Arguments& arguments, const Flag& flag, int64_t absent, int64_t most) {
  const int64_t value = arguments.number(flag).value_or(absent);
  if (value <= most) return value;
  throw InputError(fmt::format("{} is {}.", flag.name, value), fmt::format("one run takes at most {}.", most),
                   "split the work into runs with different values of --seed.");
}

void show_progress(int64_t done, int64_t total) {
  static auto last = std::chrono::steady_clock::now();
  const auto now = std::chrono::steady_clock::now();
  if (now - last < std::chrono::seconds(10)) return;
  last = now;
  fmt::print(stderr, "selftest: {} of {} searches done\n", done, total);
}

const Flag kKinds{"--kinds", Flag::text,
                  "Kinds of fault, separated by commas, or none. By default all that can run here."};
const Flag kControls{"--controls", Flag::text,
                     "Correct implementations, separated by commas, or none: cpu, fp32, unmutated (the "
                     "default is these three), cuda, or any other --impl."};
const Flag kSeeds{"--seeds", Flag::number, "How many seeds; 1 by default.", 1};
const Flag kControlCases{"--control-cases", Flag::number,
                         "Cases for each control, operator and seed; 40 by default.", 1};
const Flag kNoCheck{"--no-check", Flag::toggle, "Do not try the mutants on the suite of check."};
const Flag kFronts{
    "--fronts", Flag::text,
    "Whether mutants also run as kernels that take few types and sizes: also (the default), only or none."};

int selftest(const Arguments& arguments) {
  const std::string fronts = arguments.text(kFronts, "also");
  require_choice(kFronts.name, fronts, {"also", "only", "none"});
  SelftestPlan plan{
      .kinds = arguments.has(kKinds) ? names_in(arguments.text(kKinds)) : kinds_for_this_machine(),
      .controls = arguments.has(kControls) ? names_in(arguments.text(kControls)) : control_names(),
      .bare = fronts != "only",
      .shrink = !arguments.has(kNoShrink),
      .run_suite = !arguments.has(kNoCheck),
      .fronts = fronts != "none",
      .interrupted = interrupted,
      .on_progress = show_progress};
  plan.operators = named_operators(arguments);
  plan.first_seed = arguments.number(kSeed).value_or(0);
  plan.seeds = at_most(arguments, kSeeds, plan.seeds, kMostSeeds);
  plan.cases = at_most(arguments, kCases, plan.cases, kMostCases);
  plan.control_cases = at_most(arguments, kControlCases, plan.control_cases, kMostCases);
  plan.jobs = given_jobs(arguments, 0);
  std::vector<std::filesystem::path> inputs;
  for (const std::string& name : plan.controls) append(inputs, implementation_files(name));
  const Output output(arguments);
  output.check(inputs);
  catch_interrupts();

  Report report = run_selftest(plan);
  if (!arguments.has(kKinds) && gpu_count() == 0)
    report.notes.emplace_back("The CUDA mutants need a GPU, and were not tried.");
  return output.emit(std::move(report));
}

const Command selftest_command(
    "selftest", 80, "Count planted faults caught, and false alarms raised.",
    {{kOperators.with_help("Operators; by default all."), kKinds, kControls,
      kSeed.with_help("The first seed; 0 by default."), kSeeds,
      kCases.with_help("A fault must be caught within this many cases; 500 by default."), kControlCases,
      kNoCheck, kFronts, kNoShrink, kJobs.with_help("Searches at once; by default one for each core.")},
     output_flags()},
    selftest);

}  // namespace
}  // namespace fla_verify::cli
