// The part of a large call that the oracle judges before the call is timed. Head groups and batch entries
// are independent, so a few of them are a call of their own, with the same results.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

struct Sample {
  std::vector<int64_t> groups, batches;
  int64_t tokens = 0;  // the first so many of each sequence

  static Sample whole(const Call& call);

  // A small call whole. Of a large one, the first and the last head group of the first and the last batch
  // entry; in attention, whose cost is quadratic, only as many tokens as the oracle can afford.
  static Sample affordable(const Call& call);

  // Adds the group and the batch entry of the first value that is not finite, in each result that has one.
  // Unwritten elements are NaN, so none goes unseen for lying outside the sample.
  void include_non_finite(const Call& call, const Tensors& results);

  std::string describe(const Call& call) const;  // "2 of 16 head groups, 2 of 8 batch entries"
};

// The call with no cotangent on anything that a later token affects. Its gradients on the first `tokens`
// of each sequence are those of the call cut there.
Call silenced_after(const Call& call, int64_t tokens);

// A copy of the sampled part of a call and of its answers, which lets the rest be freed. If the sample cuts
// tokens, gradients must be answers to silenced_after().
class Excerpt {
 public:
  Excerpt(const Call& whole, Sample sample, std::span<const Candidate> candidates);

  const Call& call() const { return call_; }

  // For each candidate, a verdict on each result that it gave. Locations refer to the whole call.
  std::vector<std::vector<TensorVerdict>> judge() const;

 private:
  void locate_in_whole(TensorVerdict& verdict) const;

  Sample sample_;
  Call call_;
  std::vector<Candidate> parts_;
  std::vector<std::set<std::string>> given_;  // by candidate, with the results that a sample cannot show
};

}  // namespace fla_verify
