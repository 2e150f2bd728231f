// The evidence around one place in a call, for a reader to check a diagnosis against.
#pragma once

#include <string>
#include <vector>

#include "verify/findings/report.h"
#include "verify/formats/files/case_file.h"

namespace fla_verify {

struct Profile {
  std::vector<Table>
      tables;  // the chunks around the token, and the last; then the head replayed in other precisions
  std::vector<Plot> plots;
  std::string
      remedy;  // the least change of precision that makes the head's output accurate, if one is needed
};

// `at` names a sequence, a wide head and perhaps a token. Without `replay`, which needs inputs that lie in
// the domain, nothing is run in other precisions.
Profile profile(const CaseFile& file, const Location& at, bool replay);

}  // namespace fla_verify
