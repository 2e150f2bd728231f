// Turns failures into faults: shrinks and explains a new one, and recognises one that it has seen.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fuzz/case_list.h"
#include "fuzz/known.h"
#include "verify/check/checker.h"

namespace fla_verify {

struct TriageSettings {
  bool shrink = true;
  std::chrono::duration<double> time_per_fault{120};  // shrinking keeps what it has when this is up
  std::vector<std::string> replay_flags;              // what `fla-verify check` needs besides the cases
  std::function<bool()> interrupted = [] { return false; };
};

// Both of its jobs fill in the report of a failure. `history` holds the cases that ran just before it in the
// same worker.
class Triage {
 public:
  // No case that it tries changes a key that `space` fixes.
  Triage(Implementation& implementation, CheckSettings check, TriageSettings settings, Space space);

  // Learns a known fault from its entry's failure, of which only the `recorded` part counts, if there is a
  // record. Without one, returns the entry that has one.
  std::optional<Entry> expect(const Case& c, const std::vector<Case>& history, CaseReport& report,
                              const std::optional<Symptom>& recorded);

  // For a new fault, returns the entry that would make it known. In a `hurry`, only a kernel's first fault is
  // looked into, and the others are grouped by their symptoms.
  std::optional<Entry> examine(const Case& c, const std::vector<Case>& history, CaseReport& report,
                               bool hurry);

 private:
  struct Fault {
    const Operator* op;
    std::string variant, signature;
    Symptom symptom;
    Needs needs;
  };
  struct Findings {
    Entry smallest;
    Needs needs;
  };

  // Each returns the earlier fault that accounts for the failure, or else leaves in it what none does.
  const KnownFault* recognise_known(Failure& failure, const CaseReport& report);
  const Fault* recognise(Failure& failure, const CaseReport& report, bool hurry);

  Findings investigate(const Failure& failure, const std::vector<Case>& history, CaseReport& report,
                       bool known);

  // Widens an entry's record to the tensors that its fault spoils in larger cases, less `others`, and keeps
  // the spared cases that show none of it.
  Entry completed(Entry entry, const CaseReport& report, const Symptom& others);
  CheckCase checker_for(const CaseReport& report, std::vector<std::string> laws);
  std::string replay_command(const CaseReport& report) const;

  Implementation& implementation_;
  CheckSettings check_;
  TriageSettings settings_;
  Space space_;
  std::vector<KnownFault> known_;
  std::vector<Fault> faults_;
};

}  // namespace fla_verify
