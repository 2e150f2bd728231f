// What a run's verdict covers, what it never judged, and whether that leaves it unverified.
#pragma once

#include <span>
#include <vector>

#include "verify/cases/space.h"
#include "verify/findings/report.h"

namespace fla_verify {

// The values of Report::selection.
inline constexpr const char *kSuiteCases = "suite", *kRandomCases = "random", *kGivenCases = "given";

inline constexpr int64_t kFewestRandomCases = 8;  // of each operator, for a pass

// "say so with --limit 'T<=1', or with declare(...) in Python"
std::string how_to_declare(const std::string& limit);

// The obligations that no case can meet inside the space and the limits of any variant.
std::vector<Gap> excluded_obligations(const Operator& op, const Space& space,
                                      const std::vector<Limits>& variants);

// Fills in the report's scope, gaps and reasons for being unverified, from its cases, settings and selection.
// The gaps that it has on entry explain those that remain. Without a selection it gets only the scope.
void state_scope(Report& report);

// The reasons why cases that the user gave leave a run unverified: each must be judged, and whole.
std::vector<std::string> unjudged_given_cases(std::span<const CaseReport> reports);

}  // namespace fla_verify
