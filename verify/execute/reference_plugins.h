// The reference's two forms, behind the same interface as anyone's kernel.
#pragma once

#include "fla_plugin.h"

namespace fla_verify {

// The chunked form, rounding to nearest at the call's default precision.
const FlaPlugin* cpu_plugin();

const FlaPlugin* oracle_plugin();

}  // namespace fla_verify
