#include "tools/cli/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>

#include "verify/report/text.h"

namespace fla_verify::cli {
namespace {

constexpr double kTerminalSeconds = 0.2, kLogSeconds = 10;

std::atomic<bool> interrupt_seen = false;

bool on_terminal() { return isatty(STDERR_FILENO) != 0; }

}  // namespace

void Progress::operator()(const Report& so_far) {
  const CaseReport& last = so_far.cases.back();
  const bool failed = is_failure(last.status) && !last.known;
  failed_ += failed ? 1 : 0;
  if (failed && !last.duplicate) {
    clear();
    fmt::print(stderr, "found: {}\n", printable(last.shrunk.empty() ? last.name : last.shrunk));
  }
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (seconds < next_seconds_) return;
  next_seconds_ = seconds + (on_terminal() ? kTerminalSeconds : kLogSeconds);
  clear();
  fmt::print(stderr, "{}: {} in {:.0f} s, {} failed; at {}{}", printable(so_far.implementation),
             counted(std::ssize(so_far.cases), "case"), seconds, with_commas(failed_), last.op,
             on_terminal() ? "" : "\n");
}

void Progress::clear() {
  if (on_terminal()) std::fputs("\r\x1b[K", stderr);
}

void catch_interrupts() {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupt_seen = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

bool interrupted() { return interrupt_seen; }

}  // namespace fla_verify::cli
