// The faults of a --known list, and which failures they excuse. Nothing is excused on a likeness alone: each
// wrong tensor must come right when what the fault needs is taken away.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "fuzz/generate.h"
#include "fuzz/needs.h"
#include "fuzz/symptom.h"

namespace fla_verify {

// A failure, or the part of it that is yet to be explained.
struct Failure {
  Case at;
  Symptom symptom;
};

struct KnownFault {
  Case listed;
  std::string variant, signature;
  Symptom symptom;  // that the listed case is expected to show, and does
  bool recorded;    // whether its entry says so
  Needs needs;
  Symptom unrecorded;                      // what the listed case shows beyond its record
  Symptom traces;                          // other marks that have proved to be its doing
  std::map<std::string, Symptom> foreign;  // and those that have not, by the case line that was tried

  bool is_of(const CaseReport& report) const {
    return report.op == listed.op().name && report.variant == variant;
  }
};

// Runs another case on the kernel that failed.
using CheckCase = std::function<CaseReport(const Case&)>;

// Whether the listed case has all these needs, of which there are some.
bool shares_trigger(const KnownFault& fault, const Needs& needs);

// Whether `other` might fail by this fault as `failure` does, though that lacks what the fault needs.
bool strays_into(const KnownFault& fault, const Failure& failure, const Case& other);

// Takes out of `failure` what this fault accounts for. Where some of it outlasts the fault, it moves to a
// case that is free of that fault.
void excuse(KnownFault& fault, Failure& failure, const Space& space, const CheckCase& check);

}  // namespace fla_verify
