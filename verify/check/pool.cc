#include "verify/check/pool.h"

#include <omp.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "verify/check/checker/configurations.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr size_t kHistory = 3;
constexpr size_t kQueuedPerWorker = 16;  // enough that one slow job does not leave the others idle

using Task = std::packaged_task<std::vector<Judged>(const std::function<Worker&()>&)>;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Adds up the time that a kernel's calls take.
class Clocked : public Implementation {
 public:
  explicit Clocked(Implementation& kernel) : kernel_(kernel) {}

  const ImplementationInfo& info() override { return kernel_.info(); }
  void restart() override { kernel_.restart(); }

  Run run(const Call& call, const RunSettings& settings) override {
    const auto start = std::chrono::steady_clock::now();
    Run run = kernel_.run(call, settings);
    seconds += seconds_since(start);
    preparing_seconds += run.preparing_seconds;
    return run;
  }

  double seconds = 0, preparing_seconds = 0;

 private:
  Implementation& kernel_;
};

}  // namespace

// Threads that each start a worker when they get their first task.
class Pool::Threads {
 public:
  Threads(const Opener& open, int count) {
    const int threads = std::max(1, omp_get_max_threads() / count);
    for (int index = 0; index < count; ++index) {
      threads_.emplace_back([this, &open, index, threads](const std::stop_token& stop) {
        omp_set_num_threads(threads);
        std::optional<Worker> worker;
        const auto get = [&]() -> Worker& { return worker ? *worker : worker.emplace(open(index, threads)); };
        while (std::optional<Task> task = take(stop)) (*task)(get);
      });
    }
  }

  ~Threads() {
    for (std::jthread& thread : threads_) thread.request_stop();
  }

  std::future<std::vector<Judged>> submit(Job job) {
    const std::lock_guard lock(mutex_);
    ready_.notify_one();
    return tasks_.emplace_back([job = std::move(job)](const auto& worker) { return job(worker()); })
        .get_future();
  }

 private:
  std::optional<Task> take(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, stop, [&] { return !tasks_.empty(); });
    if (stop.stop_requested()) return std::nullopt;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable_any ready_;
  std::deque<Task> tasks_;
  std::vector<std::jthread> threads_;  // last, so that they are joined first
};

Judged Worker::check(const Case& c, const CheckSettings& settings) {
  const auto start = std::chrono::steady_clock::now();
  Clocked clocked(*implementation_);
  Judged result{c, check_configurations(clocked, c, settings), history_};
  result.kernel_seconds = clocked.seconds - clocked.preparing_seconds;
  result.judge_seconds = seconds_since(start) - clocked.seconds;
  if (history_.size() == kHistory) history_.erase(history_.begin());
  history_.push_back(c);
  return result;
}

void Worker::restart() {
  if (!history_.empty()) implementation_->restart();
  history_.clear();
}

std::optional<Refit> Worker::refit(const Case& declined, const CheckSettings& settings, const Space& space) {
  const Operator& op = declined.op();
  return refitters_.try_emplace({&op, settings.variant}, *implementation_, op, settings, space)
      .first->second.refit(declined);
}

Judged Worker::check_or_refit(const Case& c, const CheckSettings& settings, const Space& space) {
  Judged judged = check(c, settings);
  const auto declined = [](const CaseReport& r) {
    return r.status == Status::skipped && !r.refusals.empty() && r.refusals.front().taken.empty();
  };
  if (!std::ranges::all_of(judged.reports, declined)) return judged;
  for (const CaseReport& report : judged.reports) {
    CheckSettings one = settings;
    one.variant = report.variant;
    const std::optional<Refit> nearest = refit(c, one, space);
    if (!nearest) continue;
    Judged again = check(nearest->taken, settings);
    append(again.reports.front().refusals, nearest->refusals);
    return again;
  }
  return judged;
}

Pool::Pool(const Opener& open, Worker& own, int size) : open_(open), own_(own), size_(size) {}
Pool::~Pool() = default;

Job Pool::start_early(Job job) {
  if (size_ == 1) return job;
  if (!threads_) threads_ = std::make_unique<Threads>(open_, size_);
  return [started = threads_->submit(std::move(job)).share()](Worker&) { return started.get(); };
}

void Pool::run(const std::function<std::optional<Job>()>& next,
               const std::function<void(Judged)>& consume) try {
  if (size_ == 1) {
    while (const std::optional<Job> job = next()) {
      for (Judged& judged : (*job)(own_)) consume(std::move(judged));
    }
    return;
  }
  std::deque<std::future<std::vector<Judged>>> pending;
  if (!threads_) threads_ = std::make_unique<Threads>(open_, size_);
  if (!std::exchange(has_run_, true)) {
    // The first verdict need not wait for another worker to start.
    const std::optional<Job> job = next();
    if (!job) return;
    pending.push_back(std::async(std::launch::deferred, *job, std::ref(own_)));
  }
  for (bool more = true; more || !pending.empty();) {
    while (more && pending.size() < kQueuedPerWorker * size_) {
      std::optional<Job> job = next();
      more = job.has_value();
      if (more) pending.push_back(threads_->submit(std::move(*job)));
    }
    if (pending.empty()) break;
    for (Judged& judged : pending.front().get()) consume(std::move(judged));
    pending.pop_front();
  }
} catch (...) {
  threads_.reset();  // their jobs refer to what the caller is about to destroy
  throw;
}

}  // namespace fla_verify
