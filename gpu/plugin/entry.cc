// The library as a plugin: see verify/plugin/fla_plugin.h.
#include <cstdio>
#include <string_view>

#include "gpu/core/check.h"
#include "gpu/core/runtime.h"
#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

#ifdef FLA_EMULATED
constexpr const char* kName = "emulated";
constexpr DLDeviceType kDevice = kDLCPU;
#else
constexpr const char* kName = "cuda";
constexpr DLDeviceType kDevice = kDLCUDA;
#endif

// The recurrences take these. Declaring round_each_token allows that rounding, which they do not use.
constexpr const char* kServing =
    "state_dtype,round_each_token,has_initial_state,final_state_indices,num_accepted_tokens,"
    "token_state_indices,parent_tokens,checkpoint_offsets,disable_state_update,output_token_states,"
    "checkpoint_interval,return_intermediate_states";

const std::vector<Binding>& bindings() {
  static const std::vector<Binding> list = all_bindings();
  return list;
}

const Binding& find_binding(const FlaCall& call, bool needs_backward) {
  const std::string_view op = call.op, name = call.variant;
  for (const Binding& binding : bindings()) {
    if (binding.variant.op != op || binding.variant.name != name) continue;
    if (needs_backward && binding.backward == nullptr) {
      Call(call).refuse("gradients are asked for.", "this kernel has no backward.",
                        "ask for the forward only.");
    }
    return binding;
  }
  Checker(op).unsupported("there is no kernel '" + std::string(name) + "'.", "the plugin does not list it.",
                          "choose one of the plugin's variants.");
}

template <class Step>
int guarded(const FlaCall* call, Step step) {
  try {
    step();
    return FLA_OK;
  } catch (const std::exception& error) {
    std::snprintf(call->message, FLA_MESSAGE_BYTES, "%s", error.what());
    const auto* ours = dynamic_cast<const Error*>(&error);
    return ours != nullptr && ours->kind() == Error::Kind::kUnsupported ? FLA_UNSUPPORTED : FLA_ERROR;
  }
}

int plan(const FlaCall* call, FlaPlan* result) {
  return guarded(call, [&] { find_binding(*call, call->needs_backward != 0).plan(Call(*call), *result); });
}

int forward(const FlaCall* call) {
  return guarded(call, [&] { find_binding(*call, false).forward(Call(*call)); });
}

int backward(const FlaCall* call) {
  return guarded(call, [&] { find_binding(*call, true).backward(Call(*call)); });
}

const FlaPlugin* describe() {
  static const std::vector<FlaVariant> variants = [] {
    std::vector<FlaVariant> list;
    for (const Binding& binding : bindings()) list.push_back(binding.variant);
    return list;
  }();
  static const FlaPlugin plugin = {
      sizeof(FlaPlugin), FLA_PLUGIN_VERSION, kName,   kDevice, variants.data(), variants.size(), plan,
      forward,           backward,           kServing};
  return &plugin;
}

}  // namespace
}  // namespace fla_verify::gpu::plugin

const FlaPlugin* fla_plugin_entry() { return fla_verify::gpu::plugin::describe(); }

// Why no kernel can run on the current GPU, such as a driver that is too old; or null. The verifier asks
// once, where it would otherwise see every case declined.
extern "C" [[gnu::visibility("default")]] const char* fla_gpu_obstacle() try {
  fla_verify::gpu::device_limits();
  return nullptr;
} catch (const fla_verify::gpu::Error& error) {
  static const std::string message = error.what();
  return message.c_str();
}
