// Asks whether other cases fail as one did.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "verify/check/checker/checker.h"
#include "verify/check/triage/needs.h"
#include "verify/check/triage/symptom.h"

namespace fla_verify {

constexpr double kClearRatio = 3;  // a failure this far over its limit is no accident of one case's values

class Prober {
 public:
  // It looks for `symptom`, which is the failure's less what other faults account for.
  Prober(Implementation& implementation, CheckSettings settings, const CaseReport& failure,
         const Symptom& symptom);

  // In a fresh worker, after the cases that must come first.
  std::optional<CaseReport> reproduce(const Case& c, bool causes = false);

  // What a case fails with under the whole check, less what those other faults account for.
  Symptom replay(const Case& c);

  struct Result {
    Probed probed = Probed::unknown;
    double ratio = 0;
  };
  Result probe(const Case& c);
  void forget() { seen_.clear(); }

  static constexpr int kTries = 3;  // to see a failure again, which a race may not grant at once

  std::vector<Case> after;
  bool careful = false;  // a fresh worker and the whole check for every probe

 private:
  void start_afresh();

  Implementation& implementation_;
  Symptom symptom_, others_;        // what is sought, and the rest of the failure
  CheckSettings whole_, settings_;  // of the run, and of a probe
  bool plain_in_outputs_ = false;   // so that a probe needs no gradients
  std::map<std::string, Result> seen_;
};

}  // namespace fla_verify
