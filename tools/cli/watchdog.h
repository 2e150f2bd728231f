// A run notices an interruption between its steps, but the oracle's step for a large case can take minutes,
// and whoever sent the signal may follow it with SIGKILL.
#pragma once

#include <functional>

#include "fuzz/run.h"

namespace fla_verify::cli {

// Returns what `run` does, which must follow `plan`. If it is still going two seconds after an interruption,
// another thread gives `emit` the cases so far, and ends the program with the exit code that it returns.
// `blank` is the report of no cases.
Report run_watched(RunPlan& plan, const std::function<Report()>& run, Report blank,
                   const std::function<int(Report)>& emit);

}  // namespace fla_verify::cli
