// A child process in a process group of its own, with a socket for its standard input: a worker, the reader
// of pickles or a campaign's script. Each ends when that socket closes.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "verify/execute/channel.h"

namespace fla_verify {

using Seconds = std::chrono::duration<double>;

// A time limit that a busy machine does not use up. The clock stands still while the process is ready to
// run but has no core, so it counts the seconds that the process computed or slept.
class Deadline {
 public:
  Deadline(pid_t process, Seconds limit);

  void restart();
  bool passed();

 private:
  pid_t process_;
  Seconds limit_, charged_{0}, last_processor_time_{0};
  std::chrono::steady_clock::time_point start_, last_look_;
};

struct Launch {
  std::vector<std::string> command;                // the program is looked up on PATH
  std::map<std::string, std::string> environment;  // on top of this process's
  bool captured = true;  // whether what it prints goes to take_output(), or where this process's does
};

class TimedOut : public std::exception {};
class Abandoned : public std::exception {};

class Process {
 public:
  explicit Process(const Launch& launch);  // throws Unavailable
  ~Process();                              // kills the whole group
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  pid_t id() const { return id_; }

  // Its transfers throw TimedOut, Abandoned once `abandon` holds, or ChannelBroken if the process has ended.
  Channel channel(Deadline* deadline = nullptr, const std::function<bool()>& abandon = nullptr);

  // Its exit code, unless a signal ends it. Once `stop` holds, its socket is closed.
  std::optional<int> wait(const std::function<bool()>& stop);

  // What it has printed since the last call, and until it has been quiet for `quiet`; only the end, if much.
  std::string take_output(Seconds quiet = Seconds(0));

  // For a process that no longer answers: "was killed by SIGSEGV (Segmentation fault)".
  std::string describe_end();

  bool ended() const;

 private:
  void wait_for(short events, Deadline* deadline, const std::function<bool()>& abandon);
  bool read_output();

  pid_t id_ = -1;
  int socket_ = -1, output_ = -1;
  std::string printed_;
};

}  // namespace fla_verify
