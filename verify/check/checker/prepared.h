// The part of a case's check that needs no kernel: its tensors and, if it is judged by a sample, their true
// results. Those are computed on other threads, from before the kernel has answered or even loaded.
#pragma once

#include <future>
#include <memory>
#include <vector>

#include "verify/check/checker/checker.h"
#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

class Prepared {
 public:
  Prepared(Case built, const CheckSettings& settings);

  const Case& built() const { return built_; }
  const Call& call() const { return call_; }
  bool sampled() const { return verdicts_.valid(); }

  // Of a sampled call, once. The verdicts follow the candidates.
  std::future<std::vector<std::vector<TensorVerdict>>> judge(std::vector<Candidate> candidates);

 private:
  Case built_;
  Call call_;
  std::future<std::vector<std::vector<TensorVerdict>>> verdicts_;
  std::promise<std::vector<Candidate>> candidates_;  // destroyed first, which ends the wait for it
};

// Prepares a case while the kernel loads, if it is of a size at which that matters.
class HeadStart {
 public:
  HeadStart(const Case& c, const CheckSettings& settings);

  // Null unless it is this case that was prepared, and from the second time on.
  std::unique_ptr<Prepared> take(const Case& built);

 private:
  std::future<std::unique_ptr<Prepared>> prepared_;
};

}  // namespace fla_verify
