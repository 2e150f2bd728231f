#include "verify/findings/verdict.h"

#include <array>

namespace fla_verify {

std::string_view name_of(Status status) {
  static constexpr std::array kNames = {"pass", "fail", "crash", "timeout", "skipped", "inconclusive"};
  return kNames.at(static_cast<std::size_t>(status));
}

}  // namespace fla_verify
