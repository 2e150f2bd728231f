#include <algorithm>
#include <cstdlib>
#include <limits>
#include <string>

#include "gpu/core/runtime.h"
#include "gpu/error.h"

namespace fla_verify::gpu {
namespace {

int cap_in(const std::string& variable, int least) {
  constexpr int64_t kNone = std::numeric_limits<int>::max();
  const char* text = std::getenv(variable.c_str());
  if (text == nullptr || *text == '\0') return kNone;
  char* end = nullptr;
  const int64_t cap = std::strtol(text, &end, 10);
  if (*end != '\0' || cap < least) {
    throw Error(Error::Kind::kInvalid, variable + " is '" + text + "'.", "no GPU is like that.",
                "set it to a whole number from " + std::to_string(least) + " up, or unset it.");
  }
  return static_cast<int>(std::min(cap, kNone));
}

}  // namespace

DeviceLimits capped(DeviceLimits limits) {
  limits.multiprocessors = std::min(limits.multiprocessors, cap_in("FLA_VERIFY_MULTIPROCESSORS", 1));
  limits.shared_bytes =
      std::min(limits.shared_bytes, size_t{1024} * cap_in("FLA_VERIFY_SHARED_KB", kLeastSharedBytes >> 10));
  return limits;
}

}  // namespace fla_verify::gpu
