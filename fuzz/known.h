// The faults of a --known list, and which failures they excuse. Nothing is excused on a likeness alone: each
// wrong tensor must come right when what the fault needs is taken away.
#pragma once

#include <functional>
#include <optional>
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
  Symptom symptom;  // its entry's record, or else what the listed case shows
  bool recorded;
  Needs needs;
  std::optional<Symptom> revealed;  // by wrong_when_revealed(), once it is asked for

  bool is_of(const CaseReport& report) const {
    return report.op == listed.op().name && report.variant == variant;
  }
};

// Runs another case on the kernel that failed.
using CheckCase = std::function<CaseReport(const Case&)>;

// The tensors that go wrong in forms of a failing case in which its error reaches further or shows more
// plainly. With `few_shapes`, its types and options stay.
Symptom wrong_when_revealed(const Case& failing, const Space& space, bool few_shapes, const CheckCase& check);

// Whether `other` might fail by this fault as `failure` does, though that lacks what the fault needs.
bool strays_into(const KnownFault& fault, const Failure& failure, const Case& other);

// Takes out of `failure` what this fault accounts for. Where some of it outlasts the fault, it moves to a
// case that is free of that fault.
void excuse(KnownFault& fault, Failure& failure, const Space& space, const CheckCase& check);

}  // namespace fla_verify
