// What limits and obligations can say about a case or a call.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "verify/cases/case.h"

namespace fla_verify {

// Features that are no tensor.
inline constexpr const char* kPadding = "padding";  // tokens past the last offset
inline constexpr const char* kEmptySequences = "empty_sequences";
inline constexpr const char* kGradients = "gradients";
inline constexpr const char* kServing = "serving";  // any serving input or option

inline constexpr const char* kDefaultChoice = "default";  // of a key that has no value

// A key that is absent says nothing: a call has no regimes, and gate_dtype means nothing without a gate.
struct Traits {
  // B, N (sequences), heads, `group`, sizes and `copies` have one number. T has one for each sequence.
  std::map<std::string, std::vector<int64_t>, std::less<>> numbers;
  std::map<std::string, std::string, std::less<>> choices;
  std::set<std::string, std::less<>> features;  // the optional tensors that it has, and those above
};

// A case has kGradients only with `gradients`, and if it has a cotangent.
Traits traits_of(const Case& c, bool gradients = false);
Traits traits_of(const Call& call, Layout layout);

}  // namespace fla_verify
