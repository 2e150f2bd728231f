// The last line of a report: why it has its verdict, and what that verdict covers.
#pragma once

#include <string>

#include "verify/findings/report.h"

namespace fla_verify {

// "2 of 400 cases failed, with 1 distinct fault". A case counts once, however many variants ran it.
std::string verdict_reason(const Report& report);

// "Judged gla: bf16; K = V = 128; ... Never judged: packed sequences (...)." Of one operator, or of all.
// Empty if nothing was judged, or if the command has a headline of its own.
std::string verdict_scope(const Report& report, const std::string& op = "");

// The reason, then the scope.
std::string conclusion(const Report& report);

}  // namespace fla_verify
