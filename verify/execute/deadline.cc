#include "verify/execute/deadline.h"

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <string>

namespace fla_verify {

Deadline::Deadline(pid_t process, Seconds limit) : process_(process), limit_(limit) { restart(); }

void Deadline::restart() {
  start_ = last_look_ = std::chrono::steady_clock::now();
  charged_ = Seconds(0);
  last_processor_time_ = processor_time();
}

bool Deadline::passed() {
  constexpr Seconds kBetweenLooks(0.05);
  constexpr int kWorstSlowdown = 40;
  const auto now = std::chrono::steady_clock::now();
  const Seconds elapsed = now - last_look_;
  if (elapsed < kBetweenLooks) return false;

  // A long gap means that this process was stopped or starved itself, and saw nothing of the other.
  const Seconds used = processor_time(), observed = std::min(elapsed, 4 * kBetweenLooks);
  charged_ += wants_to_run() ? std::clamp(used - last_processor_time_, Seconds(0), observed) : observed;
  start_ += std::chrono::duration_cast<std::chrono::steady_clock::duration>(elapsed - observed);
  last_look_ = now;
  last_processor_time_ = used;
  return charged_ > limit_ || now - start_ > kWorstSlowdown * limit_;
}

Seconds Deadline::processor_time() const {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(process_, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    return std::chrono::steady_clock::now().time_since_epoch();
  }
  return Seconds(static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec));
}

// Whether a thread is runnable or waits for the disk.
bool Deadline::wants_to_run() const {
  std::error_code error;
  std::filesystem::directory_iterator thread("/proc/" + std::to_string(process_) + "/task", error), end;
  for (; !error && thread != end; thread.increment(error)) {
    std::string status;
    std::getline(std::ifstream(thread->path() / "stat"), status);
    const std::size_t state = status.rfind(')') + 2;
    if (state < status.size() && (status[state] == 'R' || status[state] == 'D')) return true;
  }
  return false;
}

// Every element meets one row of a state, or in attention every token of its sequence.
Seconds time_limit_for(const Call& call) {
  constexpr double kLeastSeconds = 3, kProductsPerSecond = 5e7;
  int64_t elements = 0, reach = 64;
  for (const std::vector<Field>* fields : {&call.arguments(), &call.results()}) {
    for (const Field& field : *fields) elements += element_count(field.shape);
  }
  for (const AxisSpec& axis : call.op().sizes) reach = std::max(reach, call.size(axis.name));
  if (call.op().quadratic) {
    for (const Sequence& sequence : call.sequences()) reach = std::max(reach, sequence.length());
  }
  return Seconds(kLeastSeconds +
                 static_cast<double>(elements) * static_cast<double>(reach) / kProductsPerSecond);
}

std::string timeout_fix(const Call& call) {
  constexpr size_t kManySequences = 1000;
  if (call.sequences().size() < kManySequences)
    return "if the kernel is slow and not hung, give it longer with --timeout";
  return "a kernel that loops over the sequences is likely just slow on so many: give it longer with "
         "--timeout, "
         "or leave such calls out with --set copies=1";
}

}  // namespace fla_verify
