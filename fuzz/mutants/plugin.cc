// The mutants: a variant for each kind of fault and each operator that it fits. They work in float but
// declare only their inputs' precision, as most kernels do, so each is allowed all the rounding that those
// are.
//
// Built without FLA_PLANT_FAULTS, this is a control: it shows that a mutant fails for its fault alone.
#include <algorithm>
#include <string_view>
#include <vector>

#include "fuzz/controls/launch.h"
#include "fuzz/mutants/faults.h"
#include "fuzz/mutants/layer_faults.h"

namespace fla_verify::mutants {
namespace {

struct Kind {
  const char* name;
  Fault fault;
  std::vector<const char*> also;  // its operators besides gated_oja_rule and gated_delta_rule
};

const std::vector<Kind>& kinds() {
  static const std::vector<const char*> attention = {"based", "path_attn"};
  static const std::vector<Kind> all = {
      {"dead-row-exp", Fault::dead_row_exp},
      {"tail-last-row", Fault::tail_last_row},
      {"overread", Fault::overread, attention},
      {"overwrite", Fault::overwrite, attention},
      {"unwritten-memory", Fault::unwritten_memory, {"scaled_dot_kkt"}},
      {"sign-as-mask", Fault::sign_as_mask},
      {"factored-decay-range", Fault::factored_decay_range},
      {"sum-cancellation", Fault::sum_cancellation},
      {"rounded-cancellation", Fault::rounded_cancellation, {"kda"}},
      {"unstable-inverse", Fault::unstable_inverse, {"solve_tril"}},
      {"narrow-intermediate", Fault::narrow_intermediate, attention},
      {"norm-epsilon", Fault::norm_epsilon},
      {"carry-decay", Fault::carry_decay},
      {"state-handoff", Fault::state_handoff},
      {"sequence-boundary", Fault::sequence_boundary, attention},
      {"empty-sequence", Fault::empty_sequence, attention},
      {"head-mapping", Fault::head_mapping, attention},
      {"kv-axis-mixup", Fault::kv_axis_mixup, attention},
      {"layout-assumed", Fault::layout_assumed, attention},
      {"index-overflow", Fault::index_overflow, attention},
      {"grid-limit", Fault::grid_limit, attention},
      {"split-reduction", Fault::split_reduction, attention},
      {"sync-hazard", Fault::sync_hazard, attention},
      {"config-dependent", Fault::config_dependent},
      {"option-path", Fault::option_path, {"based"}},
      {"stale-cache", Fault::stale_cache, attention},
  };
  static const std::vector<Kind> unmutated = {{"chunk", Fault::none}};
  return FLA_PLANT_FAULTS ? all : unmutated;
}

std::vector<FlaVariant> make_variants() {
  std::vector<FlaVariant> variants;
  for (const Kind& kind : kinds()) {
    for (const char* op : {"gated_oja_rule", "gated_delta_rule"}) variants.push_back({op, kind.name});
    for (const char* op : kind.also) variants.push_back({op, kind.name});
  }
  if (FLA_PLANT_FAULTS) std::ranges::copy(layer_variants(), std::back_inserter(variants));
  return variants;
}

int plan(const FlaCall* call, FlaPlan* plan) {
  plan->forward_workspace_bytes = plan->backward_workspace_bytes = sizeof(float) * kChunk * kChunk;
  const DLTensor* beta = fla_tensor(call, "beta");
  const bool per_channel = beta != nullptr && beta->ndim == 4;
  return controls::answer(*call,
                          per_channel ? "a beta per channel has no chunked form" : controls::refusal(*call));
}

template <bool kBackward>
int step(const FlaCall* call) {
  if (run_layer_mutant(*call, kBackward)) return FLA_OK;
  const auto kind = std::ranges::find(kinds(), std::string_view(call->variant), &Kind::name);
  run_mutant(*call, kBackward, kind->fault);
  return FLA_OK;
}

}  // namespace
}  // namespace fla_verify::mutants

const FlaPlugin* fla_plugin_entry() {
  using namespace fla_verify::mutants;
  static const std::vector<FlaVariant> variants = make_variants();
  static const FlaPlugin plugin{sizeof(FlaPlugin),
                                FLA_PLUGIN_VERSION,
                                "fla-verify's mutants",
                                kDLCPU,
                                variants.data(),
                                variants.size(),
                                plan,
                                step<false>,
                                step<true>};
  return &plugin;
}
