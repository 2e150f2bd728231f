#include <algorithm>
#include <cstdlib>
#include <string>

#include "gpu/core/runtime.h"
#include "gpu/error.h"

namespace fla_verify::gpu {

size_t capped_shared_bytes(size_t bytes) {
  const char* text = std::getenv("FLA_VERIFY_SHARED_KB");
  if (text == nullptr || *text == '\0') return bytes;
  char* end = nullptr;
  const int kilobytes = static_cast<int>(std::clamp(std::strtol(text, &end, 10), 0L, 1L << 20));
  if (*end != '\0' || (size_t(kilobytes) << 10) < kLeastSharedBytes) {
    throw Error(Error::Kind::kInvalid, "FLA_VERIFY_SHARED_KB is '" + std::string(text) + "'.",
                "it is a GPU's shared memory for one block, in KB, and none has less than 99.",
                "set it to a whole number from 99 up, or unset it.");
  }
  return std::min(bytes, size_t(kilobytes) << 10);
}

}  // namespace fla_verify::gpu
