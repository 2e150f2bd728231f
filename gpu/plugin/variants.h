// The plugin's kernels. Each is defined in the file of its operator.
#pragma once

#include <vector>

#include "gpu/plugin/binding.h"

namespace fla_verify::gpu::plugin {

Binding based_binding();
Binding path_stage_binding();
Binding kkt_binding();
Binding solve_binding();
Binding short_oja_binding();
Binding chunked_oja_binding();
Binding recurrent_oja_binding();

// Among an operator's variants that serve a call, users get the first.
inline std::vector<Binding> all_bindings() {
  return {
      based_binding(),     path_stage_binding(),  kkt_binding(),           solve_binding(),
      short_oja_binding(), chunked_oja_binding(), recurrent_oja_binding(),
  };
}

}  // namespace fla_verify::gpu::plugin
