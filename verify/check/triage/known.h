// The faults of a --known list, and which failures they excuse. Nothing is excused on a likeness alone: each
// wrong tensor must come right when what the fault needs is taken away, and be no more wrong than the
// entry records.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "verify/cases/space.h"
#include "verify/check/triage/error_extent.h"
#include "verify/check/triage/needs.h"
#include "verify/check/triage/symptom.h"

namespace fla_verify {

// A failure, or the part of it that is yet to be explained.
struct Failure {
  Case at;
  Symptom symptom;
  ErrorExtents shown;  // in that case
};

struct KnownFault {
  Case listed;
  std::string variant, signature;
  Symptom symptom;  // its entry's record, or else what one fault accounts for in the listed case
  bool recorded;
  Needs needs;
  ErrorExtents extents;
  Symptom others;                   // what else the listed case shows
  std::optional<Symptom> revealed;  // what it spoils in the revealing forms, once that is asked for

  bool is_of(const CaseReport& report) const {
    return report.op == listed.op().name && report.variant == variant;
  }
};

// Runs another case on the kernel that failed.
using CheckCase = std::function<CaseReport(const Case&)>;

// Checks the forms of a failing case in which its error reaches further or shows more plainly. With
// `few_shapes`, its types and options stay.
std::vector<CaseReport> check_revealing_forms(const Case& failing, const Space& space, bool few_shapes,
                                              const CheckCase& check);

// A need that a case must have for an entry to reach it, and lacks. That is the first, and under a record
// every other that is surely part of the fault.
const Need* unmet_need(const Needs& needs, bool recorded, const Case& c);

// Whether the failure is more wrong than the fault's record, or wrong in other rows.
bool outgrows(const KnownFault& fault, const Failure& failure);

// Whether `other` might fail by this fault as `failure` does, though that lacks what the fault needs.
bool strays_into(const KnownFault& fault, const Failure& failure, const Case& other);

// Takes out of `failure` what this fault accounts for. Where some of it outlasts the fault, it moves to a
// case that is free of that fault.
void excuse(KnownFault& fault, Failure& failure, const Space& space, const CheckCase& check);

}  // namespace fla_verify
