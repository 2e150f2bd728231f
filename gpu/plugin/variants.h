// The plugin's kernels. Each is defined in the file of its operator.
#pragma once

#include <vector>

#include "gpu/plugin/binding.h"

namespace fla_verify::gpu::plugin {

Binding based_binding();
Binding path_stage_binding();
Binding path_attn_binding();
Binding path_decode_binding();
Binding kkt_binding();
Binding solve_binding();
std::vector<Binding> recurrence_bindings();

// Among an operator's variants that serve a call, users get the first.
inline std::vector<Binding> all_bindings() {
  std::vector<Binding> list = {based_binding(),       path_stage_binding(), path_attn_binding(),
                               path_decode_binding(), kkt_binding(),        solve_binding()};
  for (const Binding& binding : recurrence_bindings()) list.push_back(binding);
  return list;
}

}  // namespace fla_verify::gpu::plugin
