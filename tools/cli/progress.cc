#include "tools/cli/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <ctime>

#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

constexpr double kTerminalSeconds = 0.2, kLogSeconds = 10;

std::atomic<int64_t> first_interrupt = 0;  // in milliseconds of the monotonic clock

void on_signal(int number) {
  constexpr int64_t kPatience = 3000;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (first_interrupt.compare_exchange_strong(first, now) || now - first < kPatience) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

// After SIGHUP the terminal is gone, and the report must still reach its files. fmt::print would throw.
void show(const std::string& text) { std::fputs(text.c_str(), stderr); }

bool on_terminal() { return isatty(STDERR_FILENO) != 0; }

}  // namespace

void Progress::operator()(const Report& so_far) {
  const CaseReport& last = so_far.cases.back();
  const bool failed = is_failure(last.status) && !last.known;
  failed_ += failed ? 1 : 0;
  if (failed && !last.duplicate) {
    clear();
    show(fmt::format("found: {}\n", printable(last.shrunk.empty() ? last.name : last.shrunk)));
  }
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (seconds < next_seconds_) return;
  next_seconds_ = seconds + (on_terminal() ? kTerminalSeconds : kLogSeconds);
  clear();
  show(fmt::format("{}: {} in {:.0f} s, {} failed; at {}{}", printable(so_far.implementation),
                   counted(std::ssize(so_far.cases), "case"), seconds, with_commas(failed_), last.op,
                   on_terminal() ? "" : "\n"));
}

void Progress::clear() {
  if (on_terminal()) show("\r\x1b[K");
}

void catch_interrupts() {
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);  // under nohup, the run goes on
}

bool interrupted() { return first_interrupt != 0; }

}  // namespace fla_verify::cli
