// Turns failures into faults: shrinks and explains a new one, and recognises one that it has seen.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "verify/check/checker/checker.h"
#include "verify/check/triage/case_list.h"
#include "verify/check/triage/known.h"

namespace fla_verify {

struct TriageSettings {
  bool shrink = true;
  std::chrono::duration<double> time_per_fault{120};  // shrinking keeps what it has when this is up
  std::vector<std::string> replay_flags;              // what `fla-verify check` needs besides the cases
  std::function<bool()> interrupted = [] { return false; };

  // For all new faults of a kernel that compiles for each shape, where one probe may take half a minute.
  std::chrono::duration<double> time_if_compiling = std::chrono::duration<double>::max();
};

// Failures that have been shrunk, and agree in this, are one fault.
std::string shrunk_key(const CaseReport& report);

// Both of its jobs fill in the report of a failure. `history` holds the cases that ran just before it in the
// same worker.
class Triage {
 public:
  // No case that it tries changes a key that `space` fixes.
  Triage(Implementation& implementation, const CheckSettings& check, const TriageSettings& settings,
         const Space& space)
      : implementation_(implementation), check_(check), settings_(settings), space_(space) {}

  // Learns a known fault from its entry's failure, of which only the `expected` part counts. If the entry has
  // no record, returns one that has.
  std::optional<Entry> expect(const Entry& entry, const Symptom& expected, const std::vector<Case>& history,
                              CaseReport& report);

  // In a `hurry`, only a kernel's first fault is looked into, and the others are grouped by their symptoms.
  void examine(const Case& c, const std::vector<Case>& history, CaseReport& report, bool hurry);

  bool out_of_time() const { return time_left_.count() <= 0; }  // new faults are then only grouped

  // The entries that would make every new failure so far a known one.
  std::vector<Entry> offered_entries();

 private:
  using Deadline = std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>>;

  // The line that a run offers for a --known list. It grows with each failure that is put down to its fault,
  // so that the same run passes once the line is listed.
  struct Offer {
    Entry entry;
    ErrorExtents seen;  // at first, in the entry's case

    void cover(const Symptom& symptom, ErrorExtents shown);
  };
  struct Fault {
    const Operator* op;
    std::string variant, signature;
    Symptom symptom;
    Needs needs;
    std::string configuration;

    // Its entry's has the empty key. Cases which that would not reach get one for each need that they lack.
    std::map<std::string, Offer> offers;
  };
  struct Findings {
    Entry smallest;
    Needs needs;
  };

  // Each returns the earlier fault that accounts for the failure, or else leaves in it what none does.
  const KnownFault* recognise_known(Failure& failure, const CaseReport& report);
  Fault* recognise(Failure& failure, const CaseReport& report, bool hurry);

  Findings investigate(const Failure& failure, const std::vector<Case>& history, CaseReport& report,
                       bool known, Deadline end);

  // Covers the failure. With `reveal`, it also covers what the fault spoils in larger cases, less what the
  // report shows besides the failure.
  Offer offer_for(const Entry& entry, const Failure& failure, const CaseReport& report, bool reveal,
                  Deadline end);
  Entry offered(const Offer& offer, const CheckCase& check);
  CheckCase checker_for(const std::string& variant, const std::string& configuration,
                        std::vector<std::string> laws = {});
  std::string replay_command(const CaseReport& report) const;

  Implementation& implementation_;
  const CheckSettings& check_;
  const TriageSettings& settings_;
  const Space& space_;
  std::vector<KnownFault> known_;
  std::vector<Fault> faults_;
  std::map<std::string, std::string> signatures_by_shrunk_;
  std::chrono::duration<double> time_left_ =
      implementation_.info().compiles_per_shape ? settings_.time_if_compiling : Deadline::duration::max();
};

}  // namespace fla_verify
