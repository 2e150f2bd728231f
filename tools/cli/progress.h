// What a person at the terminal sees of a long run, and how they stop it.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "verify/check/run.h"

namespace fla_verify::cli {

// Counts on standard error: one line that is rewritten on a terminal, and a line every ten seconds in a log.
class Progress {
 public:
  void judged(const Report& so_far);
  void compiling(int worker);  // from any thread
  static void clear();

 private:
  double seconds() const;
  void show_counts();

  std::mutex mutex_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double next_seconds_ = 0;
  int64_t cases_ = 0, failed_ = 0;
  std::string implementation_, op_;
  std::map<int, double> compiled_;  // when each worker was last seen compiling
};

// After this, SIGINT, SIGTERM and SIGHUP only make interrupted() true. One that comes three seconds or more
// after the first ends the program. Earlier ones do not, because `timeout` and shells send each signal twice.
void catch_interrupts();
bool interrupted();

// A run notices an interruption between its steps, but the oracle's step for a large case can take minutes,
// and whoever sent the signal may follow it with SIGKILL.
//
// Returns what `run` does, which must follow `plan`. If it is still going two seconds after an interruption,
// another thread gives `emit` the cases so far, and ends the program with the exit code that it returns.
// `blank` is the report of no cases.
Report run_watched(RunPlan& plan, const std::function<Report()>& run, Report blank,
                   const std::function<int(Report)>& emit);

}  // namespace fla_verify::cli
