// Runs the built fla-verify, as a user would.
#pragma once

#include <sys/wait.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "verify/formats/files/io.h"
#include "verify/testing/paths.h"
#include "verify/text/wording.h"

namespace fla_verify::testing {

struct Finished {
  int code = 0;  // 128 + the signal if one ended it
  std::string out, err;
};

// Runs a shell command with the built fla-verify first on the PATH: a replay line, for one.
inline Finished run_shell(const std::string& command) {
  const ScratchDir scratch;
  const std::string line = "PATH=" + shell_quote((build_dir() / "bin").string()) + ":$PATH; (" + command +
                           "\n) </dev/null >" + shell_quote((scratch / "out").string()) + " 2>" +
                           shell_quote((scratch / "err").string());
  const int status = std::system(line.c_str());  // NOLINT(bugprone-command-processor): the shell is the point
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_text(scratch / "out"),
          read_text(scratch / "err")};
}

inline Finished run_program(const std::vector<std::string>& arguments) {
  return run_shell("fla-verify " + shell_command(arguments));
}

}  // namespace fla_verify::testing
