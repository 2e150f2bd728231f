// The plugin's kernels. Each is defined in the file of its operator.
#pragma once

#include <vector>

#include "gpu/plugin/binding.h"

namespace fla_verify::gpu::plugin {

// Among an operator's variants that serve a call, users get the first.
inline std::vector<Binding> all_bindings() { return {}; }

}  // namespace fla_verify::gpu::plugin
