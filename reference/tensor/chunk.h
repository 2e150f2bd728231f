#pragma once

#include <cstdint>

namespace fla_verify {

// The tokens in a chunk of most kernels, and of `cpu` and the mutants. Explanations and pictures count in it.
// The limits do not depend on it: they are measured on chunks of many sizes.
inline constexpr int64_t kUsualChunk = 64;

}  // namespace fla_verify
