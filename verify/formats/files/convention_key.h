// Case files whose tensors are spelled in a convention. Their metadata names it; a CaseFile in memory is
// always in the operators' own form.
#pragma once

#include "verify/formats/conventions/convention.h"
#include "verify/formats/files/safetensors.h"

namespace fla_verify {

inline constexpr const char* kConventionKey = "convention";

inline Convention convention_of(const Metadata& metadata) {
  const auto found = metadata.find(kConventionKey);
  return found == metadata.end() ? Convention() : Convention::parse(found->second);
}

}  // namespace fla_verify
