#include "tools/cli/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <future>
#include <mutex>
#include <thread>

#include "tools/cli/command.h"
#include "verify/text/lists.h"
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

void Progress::judged(const Report& so_far) {
  const std::lock_guard lock(mutex_);
  const CaseReport& last = so_far.cases.back();
  const bool failed = is_failure(last.status) && !last.known;
  failed_ += failed ? 1 : 0;
  if (failed && !last.duplicate) {
    clear();
    show(fmt::format("found: {}\n", printable(last.shrunk.empty() ? last.name : last.shrunk)));
  }
  if (cases_++ == 0) next_seconds_ = 0;
  implementation_ = so_far.implementation;
  op_ = last.op;
  show_counts();
}

void Progress::compiling(int worker) {
  const std::lock_guard lock(mutex_);
  compiled_[worker] = seconds();
  show_counts();
}

double Progress::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void Progress::show_counts() {
  constexpr double kStillCompiling = 2.5;  // seconds
  const double now = seconds();
  if (now < next_seconds_) return;
  next_seconds_ = now + (on_terminal() ? kTerminalSeconds : kLogSeconds);
  std::erase_if(compiled_, [&](const auto& entry) { return now - entry.second > kStillCompiling; });
  std::string text = cases_ == 0
                         ? fmt::format("no case yet after {:.0f} s", now)
                         : fmt::format("{}: {} in {:.0f} s, {} failed; at {}", printable(implementation_),
                                       counted(cases_, "case"), now, with_commas(failed_), op_);
  if (!compiled_.empty()) text += "; compiling in " + counted(std::ssize(compiled_), "worker");
  clear();
  show(on_terminal() ? text : text + "\n");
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

Report run_watched(RunPlan& plan, const std::function<Report()>& run, Report blank,
                   const std::function<int(Report)>& emit) {
  // A copy of the findings, since the run's own report is not safe to read from another thread.
  std::mutex mutex;
  Report copy = std::move(blank);
  std::vector<CaseReport> held;  // judged, but not yet in the run's report
  const auto release = [&](const CaseReport& done) {
    std::erase_if(held,
                  [&](const CaseReport& c) { return c.name == done.name && c.variant == done.variant; });
  };
  plan.on_judged = [&](const CaseReport& report) {
    const std::lock_guard lock(mutex);
    release(report);
    held.push_back(report);
  };
  plan.on_case = [&, show = plan.on_case](const Report& so_far) {
    std::unique_lock lock(mutex);
    release(so_far.cases.back());
    if (copy.cases.empty()) {
      copy = so_far;
    } else {
      copy.add(so_far.cases.back());
    }
    lock.unlock();
    if (show) show(so_far);
  };

  std::jthread watchdog;
  std::promise<void> running;  // ends with the run, however that ends, and before the thread is joined
  watchdog = std::jthread([&, ended = running.get_future()] {
    constexpr std::chrono::milliseconds kPoll(100), kGrace(2000);
    const auto start = std::chrono::steady_clock::now();
    while (!interrupted()) {
      if (ended.wait_for(kPoll) == std::future_status::ready) return;
    }
    if (ended.wait_for(kGrace) == std::future_status::ready) return;
    const std::lock_guard lock(mutex);
    append(copy.cases, held);
    copy.incomplete = "interrupted";
    copy.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    try {
      _exit(emit(std::move(copy)));  // the workers end when their sockets close
    } catch (const std::exception& error) {
      std::fprintf(stderr, "error: %s\n", error.what());
      _exit(kNotVerified);
    }
  });
  return run();
}

}  // namespace fla_verify::cli
