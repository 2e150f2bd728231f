#include "fuzz/selftest/selftest.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "reference/tensor/error.h"
#include "tools/cli/command.h"
#include "tools/cli/kernel_flags.h"
#include "tools/cli/output.h"
#include "tools/cli/progress.h"
#include "verify/execute/device/gpu.h"
#include "verify/execute/implementation.h"
#include "verify/text/split.h"

namespace fla_verify::cli {
namespace {

constexpr int64_t kMostSeeds = 1000, kMostCases = 1'000'000;

// A list separated by commas, without repeats. "none" is the empty list.
std::vector<std::string> names_in(const std::string& text) {
  std::vector<std::string> names;
  for (const std::string& name : split(text, ',')) {
    if (name != "none" && !name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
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

int64_t at_most(const char* flag, int64_t value, int64_t most) {
  if (value <= most) return value;
  throw InputError(fmt::format("{} is {}.", flag, value), fmt::format("one run takes at most {}.", most),
                   "split the work into runs with different values of --seed.");
}

void show_progress(int64_t done, int64_t total) {
  static auto last = std::chrono::steady_clock::now();
  const auto now = std::chrono::steady_clock::now();
  if (now - last < std::chrono::seconds(10)) return;
  last = now;
  fmt::print(stderr, "selftest: {} of {} searches done\n", done, total);
}

class Selftest : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("OP", operators_, "Operators; by default all.");
    flags.add("--kinds", kinds_,
              "Kinds of fault, separated by commas, or none. By default all that can run here.");
    flags.add(
        "--controls", controls_,
        "Correct implementations, separated by commas, or none: cpu, fp32, unmutated (the default is these "
        "three), cuda, or any other --impl.");
    flags.add("--seed", seed_, "The first seed; 0 by default.");
    flags.add("--seeds", seeds_, "How many seeds; 1 by default.", 1);
    flags.add("--cases", cases_, "A fault must be caught within this many cases; 500 by default.", 1);
    flags.add("--control-cases", control_cases_, "Cases for each control, operator and seed; 40 by default.",
              1);
    flags.add("--no-check", no_check_, "Do not try the mutants on the suite of check.");
    flags.add("--fronts", fronts_,
              "Whether mutants also run as kernels that take few types and sizes: also (the default), only "
              "or none.");
    flags.add("--no-shrink", no_shrink_, "Report cases as they are found.");
    flags.add("-j,--jobs", jobs_, "Searches at once; by default one for each core.");
    output_.declare(flags);
  }

  int run() override {
    require_choice("--fronts", fronts_, {"also", "only", "none"});
    SelftestPlan plan{.kinds = kinds_.empty() ? kinds_for_this_machine() : names_in(kinds_),
                      .controls = controls_.empty() ? control_names() : names_in(controls_),
                      .bare = fronts_ != "only",
                      .shrink = !no_shrink_,
                      .run_suite = !no_check_,
                      .fronts = fronts_ != "none",
                      .interrupted = interrupted,
                      .on_progress = show_progress};
    for (const std::string& name : operators_) {
      const Operator* op = &find_operator(name);
      if (std::ranges::count(plan.operators, op) == 0) plan.operators.push_back(op);
    }
    plan.first_seed = seed_.value_or(0);
    plan.seeds = at_most("--seeds", seeds_.value_or(plan.seeds), kMostSeeds);
    plan.cases = at_most("--cases", cases_.value_or(plan.cases), kMostCases);
    plan.control_cases = at_most("--control-cases", control_cases_.value_or(plan.control_cases), kMostCases);
    plan.jobs = static_cast<int>(std::min(jobs_.value_or(0), kMostJobs));
    output_.check({.implementations = plan.controls});
    catch_interrupts();

    Report report = run_selftest(plan);
    if (kinds_.empty() && gpu_count() == 0)
      report.notes.emplace_back("The CUDA mutants need a GPU, and were not tried.");
    return output_.emit(std::move(report));
  }

 private:
  std::vector<std::string> operators_;
  std::string kinds_, controls_, fronts_ = "also";
  std::optional<int64_t> seed_, seeds_, cases_, control_cases_, jobs_;
  bool no_check_ = false, no_shrink_ = false;
  Output output_;
};

const Registration<Selftest> registration("selftest", 80,
                                          "Count planted faults caught, and false alarms raised.");

}  // namespace
}  // namespace fla_verify::cli
