// An operator's options, which travel as text.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "reference/core/operator.h"

namespace fla_verify {

// Option values as text: "0.7", "true", "fp32".
using Options = std::map<std::string, std::string, std::less<>>;

// Checks a value against its option and returns its standard spelling. Throws InputError.
std::string canonical_option(const OptionSpec& spec, std::string_view text);

// A condition as a phrase that follows "needs": "A_log", "beta_is_logit=true", "no state_indices".
std::string describe_condition(const Operator& op, std::string_view condition);

}  // namespace fla_verify
