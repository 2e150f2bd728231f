// The arguments that `check` and `fuzz` share, and what they do around a run: progress and Ctrl-C.
#pragma once

#include <functional>

#include "tools/cli/output.h"
#include "tools/cli/shared_flags.h"
#include "verify/check/run.h"

namespace fla_verify::cli {

inline const Flag kSet{"--set", Flag::list, "KEY=VALUE that every case gets, such as dtype=fp16."};
inline const Flag kLaws{"--laws", Flag::text, "Only these laws, separated by commas, or none."};
inline const Flag kLawsOnly{"--laws-only", Flag::toggle,
                            "Check the laws without the oracle: for cases of full model size."};
inline const Flag kFailFast{"--fail-fast", Flag::toggle, "Stop at the first failure."};
inline const Flag kSanitize{"--sanitize", Flag::toggle, "Run the worker under compute-sanitizer."};
inline const Flag kSanitizerTool{
    "--sanitizer-tool", Flag::text,
    "The sanitizer's tool: memcheck (the default), racecheck, synccheck or initcheck."};
inline const Flag kLarge{"--large", Flag::text,
                         "The time for cases of real size: 10s by default, or 0 for none."};
inline const Flag kAutotune{
    "--autotune", Flag::text,
    "Which of Triton's configurations to judge: each, spread, tuned, first, or one by name."};
inline const Flag kKnown{"--known", Flag::text, "A file of case lines that are expected to fail."};

// All but the output files. Repeated, they make another process judge in the same way.
Flags judging_flags();

// Checks the arguments, fills in the plan, and from then on turns Ctrl-C into an early report.
Opener prepare_judging(const Arguments& arguments, RunPlan& plan);

int finish_judging(const Arguments& arguments, Report report);

// Finishes the report that `run` makes from the plan or, if an interruption does not end it soon, one of the
// cases so far.
int finish_watched(const Arguments& arguments, RunPlan& plan, const std::function<Report()>& run);

}  // namespace fla_verify::cli
