#pragma once

#include <cstdint>

namespace fla_verify {

// The tokens in a chunk of most kernels. Explanations and pictures count in it; no verdict depends on it.
inline constexpr int64_t kUsualChunk = 64;

}  // namespace fla_verify
