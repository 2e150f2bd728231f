// A time limit that a busy machine does not use up. The clock stands still while the process is ready to
// run but has no core, so it counts the seconds that the process computed or slept.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <string>

#include "reference/core/call.h"

namespace fla_verify {

using Seconds = std::chrono::duration<double>;

class Deadline {
 public:
  Deadline(pid_t process, Seconds limit);

  void restart();
  bool passed();
  Seconds limit() const { return limit_; }

 private:
  Seconds processor_time() const;
  bool wants_to_run() const;

  pid_t process_;
  Seconds limit_, charged_{0}, last_processor_time_{0};
  std::chrono::steady_clock::time_point start_, last_look_;
};

// Many times what plain scalar code needs for the call, and a few seconds at the least.
Seconds time_limit_for(const Call& call);

// What to do about a call that ran out of time, if the kernel was only slow.
std::string timeout_fix(const Call& call);

}  // namespace fla_verify
