// What a person at the terminal sees of a long run, and how they stop it.
#pragma once

#include <chrono>
#include <cstdint>

#include "verify/report/report.h"

namespace fla_verify::cli {

// Counts on standard error: one line that is rewritten on a terminal, and a line every ten seconds in a log.
class Progress {
 public:
  void operator()(const Report& so_far);
  static void clear();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double next_seconds_ = 0;
  int64_t failed_ = 0;
};

// After this, the first SIGINT or SIGTERM only makes interrupted() true. The second ends the program.
void catch_interrupts();
bool interrupted();

}  // namespace fla_verify::cli
