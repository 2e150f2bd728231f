// Whether a call's values lie in its operator's domain.
#pragma once

#include <functional>
#include <optional>

#include "reference/core/call.h"
#include "reference/tensor/error.h"

namespace fla_verify {

// The first value that the operator is not defined for: a NaN, a gate above 0, a step outside [0, 2].
// Tokens that belong to no sequence and a pool's idle slots are not looked at.
std::optional<InputError> domain_error(const Call& call);

// The test that domain_error applies to each element of a floating argument.
std::function<bool(double)> value_domain(const Call& call, const Field& field);

// Throws InputError unless the value divides `size`, that of the axis which the option `divides`.
void check_divides(const OptionSpec& spec, const std::string& value, int64_t size);

// "g[batch=0, token=17, head=2]"
std::string describe_element(const Field& field, int64_t index);

}  // namespace fla_verify
