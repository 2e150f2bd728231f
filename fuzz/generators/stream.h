// One operator's endless stream of fuzz cases, in batches that stand alone.
//
// A batch starts with fresh cases, each the one of a few draws that covers the most new pairs of features.
// The first batch draws until it meets the obligations that a pass needs, and the first serving calls until
// they meet those of serving. A batch's other cases are steered: neighbours of whichever case of the batch
// came closest to its limit. Nothing but the seed and the batch's own results enters, so the cases do not
// depend on workers or shards.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "verify/cases/random.h"
#include "verify/cases/space.h"
#include "verify/check/suite/coverage.h"
#include "verify/check/suite/obligations.h"

namespace fla_verify {

constexpr int64_t kBatchCases = 8, kFreshCases = 6;

class CaseStream {
 public:
  // Each case lies inside the limits of at least one of the `variants`, if there are any. With `large`, one
  // in 56 is very long, or has many heads or sequences.
  CaseStream(const Operator& op, Space space, uint64_t seed, std::vector<Limits> variants = {},
             bool large = false);

  std::vector<Case> fresh_cases(int64_t batch);  // fastest when batches are asked for in order

  Case values_for_series(int64_t index) const;  // see verify/check/large.h

  // These two may be called from any thread.
  Case steered_case(const Case& closest, int64_t index) const;
  std::vector<std::string> laws_for(int64_t index) const;  // the case's share of law_names()

 private:
  Case fitted(const Case& c, RandomKey key) const;
  Case next_fresh_case(int64_t fresh);

  const Operator* op_;
  Space space_;
  std::vector<Limits> variants_;
  RandomKey key_;
  bool large_;
  int64_t epoch_ = -1;
  std::vector<Case> epoch_cases_;
  std::optional<CoverageMap> covered_;      // by those
  std::vector<const Obligation*> awaited_;  // by the draws, since no case has met them yet
};

}  // namespace fla_verify
