// Judges one case on one implementation: against the oracle, for its use of memory, and by the laws.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "verify/cases/case.h"
#include "verify/execute/implementation.h"
#include "verify/findings/report.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

class HeadStart;

struct CheckSettings {
  bool gradients = true;
  bool oracle = true;                  // without it, only a law's suspicion calls the oracle, on those heads
  bool causes = false;                 // whether a wrong result is tried against the known mistakes
  std::optional<Precision> precision;  // in place of what the implementation declares
  std::string variant;                 // only this one
  std::optional<std::vector<std::string>> laws;  // only these, of law_names()
  Convention convention;                         // that the kernel keeps
  std::vector<std::string> limits;               // that every variant has, beside those it declares
  std::string autotune;                          // as in RunSettings
  std::shared_ptr<HeadStart> head_start;         // on the next case, with these settings
};

// "repeatability", which also shows that no result depends on stray memory; those of laws();
// "batch_invariance".
std::vector<std::string> law_names();

// The implementation's variants for an operator, or the one that the settings name.
std::vector<Variant> variants_of(Implementation& implementation, const Operator& op,
                                 const CheckSettings& settings);

// A report for each variant that the implementation has for the case's operator, or one that says that it
// has none.
std::vector<CaseReport> check_case(Implementation& implementation, const Case& c,
                                   const CheckSettings& settings = {});

}  // namespace fla_verify
