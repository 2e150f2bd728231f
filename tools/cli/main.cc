#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <new>

#include "reference/tensor/error.h"
#include "tools/cli/command.h"
#include "verify/execute/kernel.h"
#include "verify/text/wording.h"

namespace {

using namespace fla_verify::cli;

// The hidden command that runs a kernel for the other commands.
const Command worker_command("worker", 1000, "", {},
                             [](const Arguments&) -> int { fla_verify::serve(fla_verify::load_kernel); });

int complain(int exit_code, const char* prefix, const char* message) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s: %s\n", prefix, fla_verify::printable(message, true).c_str());
  return exit_code;
}

// Each run of a case frees a few MiB and asks for them again, and fresh pages are slow to fault in.
void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
}

}  // namespace

int main(int argc, char** argv) {
  keep_freed_memory();
  try {
    return dispatch({argv + std::min(argc, 1), argv + argc});
  } catch (const fla_verify::InputError& error) {
    return complain(kBadInput, "error", error.what());
  } catch (const fla_verify::Unavailable& error) {
    return complain(kNotVerified, "not verified", error.what());
  } catch (const std::bad_alloc&) {
    return complain(kNotVerified, "not verified", "out of memory. Use a smaller case, or fewer --jobs.");
  } catch (const std::exception& error) {
    return complain(kNotVerified, "not verified: internal error", error.what());
  }
}
