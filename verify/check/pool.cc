#include "verify/check/pool.h"

#include <omp.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

namespace fla_verify {
namespace {

constexpr size_t kHistory = 3;
constexpr size_t kQueuedPerWorker = 16;  // enough that one slow job does not leave the others idle

using Task = std::packaged_task<std::vector<Judged>(const std::function<Worker&()>&)>;

// Threads that each start a worker when they get their first task.
class Threads {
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

}  // namespace

Judged Worker::check(const Case& c, const CheckSettings& settings) {
  Judged result{c, check_case(*implementation_, c, settings), history_};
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

void run_jobs(const Opener& open, Worker& own, int jobs, const std::function<std::optional<Job>()>& next,
              const std::function<void(Judged)>& consume) {
  if (jobs == 1) {
    while (const std::optional<Job> job = next()) {
      for (Judged& judged : (*job)(own)) consume(std::move(judged));
    }
    return;
  }
  Threads threads(open, jobs);
  std::deque<std::future<std::vector<Judged>>> pending;
  for (bool more = true; more || !pending.empty();) {
    while (more && pending.size() < kQueuedPerWorker * jobs) {
      std::optional<Job> job = next();
      more = job.has_value();
      if (more) pending.push_back(threads.submit(std::move(*job)));
    }
    if (pending.empty()) break;
    for (Judged& judged : pending.front().get()) consume(std::move(judged));
    pending.pop_front();
  }
}

}  // namespace fla_verify
