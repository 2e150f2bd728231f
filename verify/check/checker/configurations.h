// The configurations of a kernel's autotuners. A fault may hide in the one that wins on another GPU.
#pragma once

#include <string>
#include <vector>

#include "verify/check/checker/checker.h"

namespace fla_verify {

// The values of RunSettings::autotune, besides the name of a configuration.
inline constexpr const char* kTuned = "tuned";    // the fastest, as users get it
inline constexpr const char* kFirst = "first";    // the first that runs
inline constexpr const char* kSpread = "spread";  // one that follows from the call's sizes and types
inline constexpr const char* kEach = "each";      // the first, once all are compiled

// check_case(), and with kEach again under every other configuration, one kernel at a time. Each of those
// that fails gets a report of its own.
std::vector<CaseReport> check_configurations(Implementation& implementation, const Case& c,
                                             const CheckSettings& settings);

// The one configuration that makes this case fail; or else the setting that it failed under.
std::string configuration_at_fault(Implementation& implementation, const Case& c,
                                   const CheckSettings& settings, const CaseReport& failure);

// Says in a run's report how many configurations it judged. One that it names must be among them.
void state_configurations(const std::string& autotune, Report& report);

}  // namespace fla_verify
