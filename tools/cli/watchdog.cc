#include "tools/cli/watchdog.h"

#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>

#include "tools/cli/progress.h"

namespace fla_verify::cli {
namespace {

constexpr std::chrono::milliseconds kPoll(100), kGrace(2000);

// A copy of the findings, since the run's own report is not safe to read from another thread.
class Findings {
 public:
  explicit Findings(Report blank) : report_(std::move(blank)) {}

  void hold(const CaseReport& report) {
    const std::lock_guard lock(mutex_);
    release(report);
    held_.push_back(report);
  }

  void add_last_of(const Report& so_far) {
    const std::lock_guard lock(mutex_);
    release(so_far.cases.back());
    if (report_.cases.empty()) {
      report_ = so_far;
    } else {
      report_.add(so_far.cases.back());
    }
  }

  Report interrupted_report() {
    const std::lock_guard lock(mutex_);
    Report report = report_;
    report.cases.insert(report.cases.end(), held_.begin(), held_.end());
    report.incomplete = "interrupted";
    return report;
  }

 private:
  void release(const CaseReport& report) {
    std::erase_if(held_, [&](const CaseReport& held) {
      return held.name == report.name && held.variant == report.variant;
    });
  }

  std::mutex mutex_;
  Report report_;
  std::vector<CaseReport> held_;  // judged, but not yet in the run's report
};

// False if the run ends first.
bool is_stuck(const std::stop_token& run_ended) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any alarm;
  const auto ends_within = [&](std::chrono::milliseconds time) {
    return alarm.wait_for(lock, run_ended, time, [&] { return run_ended.stop_requested(); });
  };
  while (!interrupted()) {
    if (ends_within(kPoll)) return false;
  }
  return !ends_within(kGrace);
}

}  // namespace

Report run_watched(RunPlan& plan, const std::function<Report()>& run, Report blank,
                   const std::function<int(Report)>& emit) {
  const auto start = std::chrono::steady_clock::now();
  const auto findings = std::make_shared<Findings>(std::move(blank));
  plan.on_judged = [findings](const CaseReport& report) { findings->hold(report); };
  plan.on_case = [findings, show = plan.on_case](const Report& so_far) {
    findings->add_last_of(so_far);
    if (show) show(so_far);
  };
  const std::jthread watchdog([&](const std::stop_token& run_ended) {
    constexpr int kNotVerified = 3;
    if (!is_stuck(run_ended)) return;
    Report report = findings->interrupted_report();
    report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    try {
      _exit(emit(std::move(report)));  // the workers end when their sockets close
    } catch (const std::exception& error) {
      std::fprintf(stderr, "error: %s\n", error.what());
      _exit(kNotVerified);
    }
  });
  return run();
}

}  // namespace fla_verify::cli
