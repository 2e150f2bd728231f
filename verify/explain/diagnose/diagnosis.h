// Why one call of a training step went wrong. docs/diagnose.md gives the rules.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "verify/findings/report.h"
#include "verify/formats/files/case_file.h"

namespace fla_verify {

enum class Culprit { inputs, recurrence, precision, kernel, undetermined };

std::string_view name_of(Culprit culprit);      // "bad_inputs"
std::string_view headline_of(Culprit culprit);  // "the inputs were already bad"

struct Diagnosis {
  Culprit culprit = Culprit::undetermined;
  CaseReport report;      // its message says what was found
  Location at;            // where it starts, with the head among the wide heads; -1 where nothing is known
  int64_t plain_by = -1;  // the token by which it shows, if that is later
  std::vector<std::string> notes;
};

// Works from the inputs alone, and judges any results that the file has.
Diagnosis diagnose(const CaseFile& file, const std::string& name);

// Gives a file new results, by running a kernel on its call. False if the kernel gave none.
using Refresh = std::function<bool(CaseFile&)>;

// The smallest part of the file, among a few, that gets the same diagnosis: at best one head group and a few
// chunks of one sequence. Its metadata says where it was cut from.
std::optional<CaseFile> cut_down(const CaseFile& file, const Diagnosis& diagnosis,
                                 const Refresh& refresh = nullptr);

}  // namespace fla_verify
