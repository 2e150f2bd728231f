// Turns failures into faults: shrinks and explains a new one, and recognises one that it has seen.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "fuzz/needs.h"
#include "fuzz/symptom.h"
#include "verify/check/checker.h"

namespace fla_verify {

struct TriageSettings {
  bool shrink = true;
  std::chrono::duration<double> time_per_fault{120};  // shrinking keeps what it has when this is up
  std::vector<std::string> replay_flags;              // what `fla-verify check` needs besides the cases
  std::function<bool()> interrupted = [] { return false; };
};

class Triage {
 public:
  Triage(Implementation& implementation, CheckSettings check, TriageSettings settings);

  // Fills in the report of a failure. `history` holds the cases that ran just before it in the same worker.
  // A `known` failure makes its later duplicates known too. In a `hurry`, only a kernel's first fault is
  // looked into, and the others are grouped by their symptoms.
  void examine(const Case& c, const std::vector<Case>& history, CaseReport& report, bool known, bool hurry);

 private:
  struct Fault {
    const Operator* op;
    std::string variant, signature;
    Symptom symptom;
    Needs needs;
    bool known = false;
  };
  class Prober;

  // The earlier fault that accounts for this failure. Where one accounts for part of it, `c` becomes a case
  // that still fails without it.
  const Fault* recognise(Case& c, const CaseReport& report, bool hurry);
  Needs investigate(const Case& c, const std::vector<Case>& history, CaseReport& report);
  std::string replay_command(const CaseReport& report) const;

  Implementation& implementation_;
  CheckSettings check_;
  TriageSettings settings_;
  std::vector<Fault> faults_;
};

}  // namespace fla_verify
