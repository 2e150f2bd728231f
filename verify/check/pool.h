// Runs jobs on several workers at once, and hands their results back in the jobs' order.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "verify/check/checker/checker.h"
#include "verify/check/suite/refit.h"

namespace fla_verify {

// Starts one more instance of the implementation. The arguments are those of WorkerSettings.
using Opener = std::function<std::shared_ptr<Implementation>(int index, int threads)>;

struct Judged {
  Case judged;
  std::vector<CaseReport> reports;               // one for each variant
  std::vector<Case> history;                     // the cases that ran just before it in the same worker
  double kernel_seconds = 0, judge_seconds = 0;  // neither counts compiling
};

class Worker {
 public:
  explicit Worker(std::shared_ptr<Implementation> implementation)
      : implementation_(std::move(implementation)) {}

  Judged check(const Case& c, const CheckSettings& settings);
  void restart();

  // A case that every variant declines gives its place to the nearest one that one of them takes.
  Judged check_or_refit(const Case& c, const CheckSettings& settings, const Space& space);

  // The nearest case that the settings' variant takes. A worker serves one run, whose space never changes.
  std::optional<Refit> refit(const Case& declined, const CheckSettings& settings, const Space& space);

 private:
  std::shared_ptr<Implementation> implementation_;
  std::vector<Case> history_;
  std::map<std::pair<const Operator*, std::string>, Refitter> refitters_;  // by variant
};

using Job = std::function<std::vector<Judged>(Worker&)>;

// Its workers start when they are first needed, and keep what they have loaded and compiled until it ends.
class Pool {
 public:
  Pool(const Opener& open, Worker& own, int size);  // with a size of 1 it starts no thread, and uses `own`
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int size() const { return size_; }

  // Starts a long job now. The one that is returned stands in its place, and only waits for it.
  Job start_early(Job job);

  // Calls `next` until it returns nothing, and `consume` on the calling thread.
  void run(const std::function<std::optional<Job>()>& next, const std::function<void(Judged)>& consume);

 private:
  class Threads;

  const Opener& open_;
  Worker& own_;
  int size_;
  bool has_run_ = false;
  std::unique_ptr<Threads> threads_;
};

}  // namespace fla_verify
