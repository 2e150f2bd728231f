// The worker's side.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "verify/execute/kernel.h"

namespace fla_verify {

using KernelLoader =
    std::function<std::unique_ptr<Kernel>(const std::string& name, const WorkerSettings& settings)>;

// Answers the verifier, whose socket is this process's standard input. When the verifier goes away, for
// whatever reason, this kills its whole process group. Throws InputError if no verifier started it.
[[noreturn]] void serve(const KernelLoader& load);

// Answers a verifier that this process started, until that closes the socket.
void serve_in_place(int socket, Implementation& implementation);

// Restarts the clock of the current request. Any thread may call it, while it knows that the time goes to
// compiling and not to a hang.
void report_progress();

}  // namespace fla_verify
