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

// The flags that activate or normalise an input and that are off in the call, but with which the stored
// output is close to the exact one. Empty unless it is far off without them. Values that are not finite do
// not count.
std::vector<std::string> flags_shown_by_output(const CaseFile& file);

// What a kernel does under these flags: "normalised q and k".
std::string describe_flags(const Operator& op, const std::vector<std::string>& flags);

// The evidence around one place in a call, for a reader to check a diagnosis against.
struct Profile {
  std::vector<Table> tables;  // the chunks around the token, and the last; then the head in other precisions
  std::vector<Plot> plots;
  std::string remedy;  // the least change of precision that makes the head's output accurate, if it needs one
};

// `at` names a sequence, a wide head and perhaps a token. Without `replay`, which needs inputs that lie in
// the domain, nothing is run in other precisions.
Profile profile(const CaseFile& file, const Location& at, bool replay);

}  // namespace fla_verify
