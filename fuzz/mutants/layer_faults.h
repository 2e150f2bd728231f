// Faults that have shipped in kernels of RWKV-7, the convolution and the gated norm.
#pragma once

#include <fla_plugin.h>

#include <vector>

namespace fla_verify::mutants {

// The operator and the kind of each.
std::vector<FlaVariant> layer_variants();

// One step of the mutant that the call's variant names. Returns false if it is none of these.
bool run_layer_mutant(const FlaCall& call, bool backward);

}  // namespace fla_verify::mutants
