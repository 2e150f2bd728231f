// The presets of vLLM, SGLang and FlashInfer say more than their settings do: how that engine calls a Python
// function. That part is in tools/python/fla_verify/_engines.py, and needs the preset's name.
#pragma once

#include <optional>
#include <string>

#include "verify/formats/conventions/convention.h"

namespace fla_verify {

// The name of its preset, if that is an engine's.
std::optional<std::string> engine_preset(const Convention& convention);

// What --convention needs for the settings of `wanted`, with the kernel called as it was under `given`.
std::string convention_argument(const Convention& wanted, const Convention& given);

}  // namespace fla_verify
