// JSON as people save it. This header is slow to compile: include it only from sources that need it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "reference/tensor/tensor.h"

namespace fla_verify {

using Json = nlohmann::json;

// Takes comments, trailing commas, and the NaN and Infinity that Python writes (as strings). Throws
// InputError, also for nesting so deep that walking it could exhaust the stack.
Json parse_json(std::string_view text, const Json::parser_callback_t& callback = nullptr);

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json& json);

// A string's own text, or any other value's JSON.
std::string scalar_text(const Json& json);

// Throws InputError unless it is an array of sizes.
Shape parse_shape(const Json& json);

}  // namespace fla_verify
