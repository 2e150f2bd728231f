// Correct kernels for counting false alarms: token by token in float, and held to fp32 precision whatever
// the inputs' type.
#include <iterator>

#include "fuzz/controls/layers.h"
#include "fuzz/controls/serving.h"

namespace fla_verify::controls {
namespace {

constexpr FlaVariant kVariants[] = {{"based", "fp32"},
                                    {"path_attn", "fp32"},
                                    {"path_fwd_stage", "fp32"},
                                    {"scaled_dot_kkt", "fp32"},
                                    {"solve_tril", "fp32"},
                                    {"gated_oja_rule", "fp32"},
                                    {"delta_rule", "fp32"},
                                    {"gated_delta_rule", "fp32"},
                                    {"kda", "fp32"},
                                    {"simple_gla", "fp32"},
                                    {"gla", "fp32"},
                                    {"gdn2", "fp32"},
                                    {"rwkv7", "fp32"},
                                    {"mamba2", "fp32"},
                                    {"causal_conv1d", "fp32"},
                                    {"gated_rms_norm", "fp32"}};

int plan(const FlaCall* call, FlaPlan* plan) {
  plan->precision = FLA_PRECISION_FP32;
  return answer(*call, refusal(*call));
}

template <bool kBackward>
int step(const FlaCall* call) {
  if (is_headless(*call)) {
    HeadlessLaunch(*call, kBackward).run_sequences();
  } else if (is_serving(*call)) {
    ServingLaunch(*call).serve();
  } else {
    Launch(*call, kBackward).run();
  }
  return FLA_OK;
}

}  // namespace
}  // namespace fla_verify::controls

const FlaPlugin* fla_plugin_entry() {
  using namespace fla_verify::controls;
  static const FlaPlugin plugin{sizeof(FlaPlugin),
                                FLA_PLUGIN_VERSION,
                                "fla-verify's controls",
                                kDLCPU,
                                kVariants,
                                std::size(kVariants),
                                plan,
                                step<false>,
                                step<true>,
                                kServingFeatures};
  return &plugin;
}
