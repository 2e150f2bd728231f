// The verifier's side of a worker process.
#pragma once

#include <memory>
#include <string>

#include "verify/execute/implementation.h"
#include "verify/execute/process.h"

namespace fla_verify {

// Starts a process that calls serve(), and has it load the kernel of this name. `slowness` multiplies the
// default time limits. Throws InputError or Unavailable.
std::unique_ptr<Implementation> start_worker(Launch launch, const std::string& name,
                                             const WorkerSettings& settings, double slowness);

// The roles reversed, for a function that cannot be moved to another process: its process has started this
// one, and answers on standard input with serve_in_place(). It can be neither timed out nor restarted.
std::unique_ptr<Implementation> connect_to_caller(const WorkerSettings& settings);

// The first report in what compute-sanitizer printed, as one line; empty if there is none.
std::string sanitizer_report(const std::string& printed);

}  // namespace fla_verify
