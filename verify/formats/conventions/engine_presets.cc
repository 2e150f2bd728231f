#include "verify/formats/conventions/engine_presets.h"

#include <array>

#include "verify/text/lists.h"

namespace fla_verify {

std::optional<std::string> engine_preset(const Convention& convention) {
  constexpr std::array<std::string_view, 3> kEngines = {"vllm", "sglang", "flashinfer"};
  const std::string description = convention.description();  // starts with the preset's name
  const std::string name = description.substr(0, description.find_first_of(", "));
  return contains(kEngines, name.substr(0, name.find('-'))) ? std::optional(name) : std::nullopt;
}

std::string convention_argument(const Convention& wanted, const Convention& given) {
  std::optional<std::string> words = engine_preset(given);
  if (!words) return wanted.text();
  const Convention preset = Convention::parse(*words);
  for (const ConventionSetting& setting : convention_settings()) {
    if (const std::string value = wanted.value(setting.key); value != preset.value(setting.key))
      *words += "," + setting.key + "=" + value;
  }
  return *words;
}

}  // namespace fla_verify
