// Narrow fronts: a mutant as a kernel that takes little, as most real ones do.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fuzz/run.h"

namespace fla_verify::selftest {

// Every kind of fault is planted in this operator, and most models use it.
inline constexpr const char* kFrontOperator = "gated_delta_rule";

struct Front {
  std::string name;
  std::string refused;   // limits outside which it declines a call, and which the verifier must learn
  std::string declared;  // limits that it declares
  std::string model;
  std::vector<std::string_view> lacks;  // of what some faults need
};

const std::vector<Front>& fronts();

// What a kind of fault needs that the front lacks. Empty if it can show there.
std::string_view hidden_by(const Front& front, std::string_view kind);

// Puts the plan and the implementation behind the front.
Opener behind(const Front& front, Opener open, RunPlan& plan);

}  // namespace fla_verify::selftest
