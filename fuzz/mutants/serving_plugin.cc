// The mutants of serving calls. They are a plugin of their own, since a plugin lists its serving features for
// all its variants. Without their faults they are the fp32 control.
#include <algorithm>
#include <string_view>
#include <vector>

#include "fuzz/controls/serving.h"

namespace fla_verify::mutants {
namespace {

using controls::Sequence;
using controls::ServingLaunch;

// With no draft accepted it reads column -1, which is the previous row's last slot.
struct NoneAccepted : ServingLaunch {
  using ServingLaunch::ServingLaunch;
  int64_t start_column(int64_t n) const override { return index("num_accepted_tokens", n) - 1; }
};

// It files the states of the tokens by pool slot, and not by batch row.
struct StatesBySlot : ServingLaunch {
  using ServingLaunch::ServingLaunch;
  int64_t row_of_token_states(const Sequence& sequence) const override {
    return find("state_indices") != nullptr ? sequence.state : sequence.batch;
  }
};

// A fresh sequence starts from what its slot last held.
struct StaleSlot : ServingLaunch {
  using ServingLaunch::ServingLaunch;
  bool is_fresh(int64_t /*n*/) const override { return false; }
};

// Every draft continues from the one before it.
struct TreeAsChain : ServingLaunch {
  using ServingLaunch::ServingLaunch;
  int64_t parent(const Sequence& /*sequence*/, int64_t token) const override { return token - 1; }
};

// The final state goes back to the slot that it was read from, whatever the call says.
struct StoreInPlace : ServingLaunch {
  using ServingLaunch::ServingLaunch;
  int64_t final_slot(int64_t /*n*/, const Sequence& sequence) const override { return sequence.state; }
};

// A checkpoint lacks its last token.
struct EarlyCheckpoint : ServingLaunch {
  using ServingLaunch::ServingLaunch;
  int64_t checkpoint_tokens(int64_t tokens) const override { return std::max<int64_t>(tokens - 1, 0); }
};

// It takes the slots of a pool to follow each other without a gap.
struct DensePool : ServingLaunch {
  using ServingLaunch::ServingLaunch;
  int64_t slot_stride(const DLTensor& states) const override { return states.shape[1] * states.strides[1]; }
};

struct Kind {
  const char* name;
  void (*serve)(const FlaCall& call);
};

template <class Mutant>
void serve(const FlaCall& call) {
  Mutant(call).serve();
}

constexpr Kind kKinds[] = {
    {"none-accepted", serve<NoneAccepted>},  {"states-by-slot", serve<StatesBySlot>},
    {"stale-slot", serve<StaleSlot>},        {"tree-as-chain", serve<TreeAsChain>},
    {"store-in-place", serve<StoreInPlace>}, {"early-checkpoint", serve<EarlyCheckpoint>},
    {"dense-pool", serve<DensePool>}};

int plan(const FlaCall* call, FlaPlan* /*plan*/) { return controls::answer(*call, controls::refusal(*call)); }

template <bool kBackward>
int step(const FlaCall* call) {
  if (controls::is_serving(*call)) {
    std::ranges::find(kKinds, std::string_view(call->variant), &Kind::name)->serve(*call);
  } else {
    controls::Launch(*call, kBackward).run();
  }
  return FLA_OK;
}

std::vector<FlaVariant> make_variants() {
  std::vector<FlaVariant> variants;
  for (const Kind& kind : kKinds) {
    for (const char* op : {"gated_oja_rule", "gated_delta_rule"}) variants.push_back({op, kind.name});
  }
  return variants;
}

}  // namespace
}  // namespace fla_verify::mutants

const FlaPlugin* fla_plugin_entry() {
  using namespace fla_verify::mutants;
  static const std::vector<FlaVariant> variants = make_variants();
  static const FlaPlugin plugin{sizeof(FlaPlugin),
                                FLA_PLUGIN_VERSION,
                                "fla-verify's serving mutants",
                                kDLCPU,
                                variants.data(),
                                variants.size(),
                                plan,
                                step<false>,
                                step<true>,
                                fla_verify::controls::kServingFeatures};
  return &plugin;
}
