// A child process in a process group of its own, with a socket for its standard input and a pipe for what
// it prints.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "verify/execute/deadline.h"

namespace fla_verify {

// Set in a worker's environment.
constexpr const char* kWorkerVariable = "FLA_VERIFY_WORKER";

struct Launch {
  std::vector<std::string> command;                // the program is looked up on PATH
  std::map<std::string, std::string> environment;  // on top of this process's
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
  int socket() const { return socket_; }

  // Returns when the socket is ready for these poll() events. Throws TimedOut, Abandoned once `abandon`
  // holds, or ChannelBroken if the process has ended.
  void wait_for(short events, Deadline& deadline, const std::function<bool()>& abandon = nullptr);

  // What it has printed since the last call, and until it has been quiet for `quiet`; only the end, if much.
  std::string take_output(Seconds quiet = Seconds(0));

  // For a process that no longer answers: "was killed by SIGSEGV (Segmentation fault)".
  std::string describe_end();

  bool ended() const;

 private:
  bool read_output();

  pid_t id_ = -1;
  int socket_ = -1, output_ = -1;
  std::string printed_;
};

}  // namespace fla_verify
