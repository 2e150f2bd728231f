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
  std::vector<CaseReport> reports;  // one for each variant
  std::vector<Case> history;        // the cases that ran just before it in the same worker
};

class Worker {
 public:
  explicit Worker(std::shared_ptr<Implementation> implementation)
      : implementation_(std::move(implementation)) {}

  Judged check(const Case& c, const CheckSettings& settings);
  void restart();

  // The nearest case that the settings' variant takes. A worker serves one run, whose space never changes.
  std::optional<Refit> refit(const Case& declined, const CheckSettings& settings, const Space& space);

 private:
  std::shared_ptr<Implementation> implementation_;
  std::vector<Case> history_;
  std::map<std::pair<const Operator*, std::string>, Refitter> refitters_;  // by variant
};

using Job = std::function<std::vector<Judged>(Worker&)>;

// Calls `next` until it returns nothing, and `consume` on the calling thread. With one job it starts no
// thread and uses `own`.
void run_jobs(const Opener& open, Worker& own, int jobs, const std::function<std::optional<Job>()>& next,
              const std::function<void(Judged)>& consume);

}  // namespace fla_verify
