#include <malloc.h>
#include <omp.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <new>

#include "reference/tensor/error.h"
#include "tools/cli/command.h"
#include "verify/execute/implementation.h"
#include "verify/text/wording.h"

namespace {

constexpr int kBadInput = 2, kNotVerified = 3;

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

// GCC's OpenMP lets a waiting thread spin for milliseconds. On a busy machine that keeps the awaited thread
// off its core, and counts against a worker's time limit. The setting is read before main, so the program
// starts again with it, or goes on as it is if that fails.
void spin_briefly(char** argv) {
  if (std::getenv("GOMP_SPINCOUNT") != nullptr || std::getenv("OMP_WAIT_POLICY") != nullptr) return;
  if (setenv("GOMP_SPINCOUNT", "2000", 1) != 0) return;
  if (omp_get_proc_bind() != omp_proc_bind_false) return;  // a new start would inherit this thread's one core
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (self.filename() == "fla-verify") execv(self.c_str(), argv);
}

}  // namespace

int main(int argc, char** argv) {
  spin_briefly(argv);
  keep_freed_memory();
  try {
    return fla_verify::cli::dispatch(argc, argv);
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
