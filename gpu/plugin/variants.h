// The plugin's kernels. Each is defined in the file of its operator.
#pragma once

#include <vector>

#include "gpu/plugin/binding.h"

namespace fla_verify::gpu::plugin {

Binding kkt_binding();
Binding recurrent_oja_binding();

// Among an operator's variants that serve a call, users get the first.
inline std::vector<Binding> all_bindings() {
  return {
      kkt_binding(),
      recurrent_oja_binding(),
  };
}

}  // namespace fla_verify::gpu::plugin
