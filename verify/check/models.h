// The shapes, gate ranges and options of released models' linear-attention layers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "verify/check/run.h"

namespace fla_verify {

struct Model {
  std::vector<std::string> names;
  std::string op;
  int64_t heads = 0, wide_heads = 0, key_size = 0, value_size = 0;
  std::string regimes;       // as in a case line: what the layer's initialiser gives
  std::string options;       // likewise: what its fused kernels do beside the recurrence
  std::string norm_options;  // of the gated norm after it

  // "H=16 HV=32 K=128 V=128 gate=qwen use_q_l2norm=true ...", with the heads split so many ways.
  std::string keys(int64_t ways = 1) const;
};

const std::vector<Model>& models();

// Gives every case of a run the model's shapes, and its regimes and options where the case aims at no other,
// except for keys that the plan already fixes. A kernel that lacks such an option is judged without it. Picks
// the model's operator if the plan names none. "NAME/8" divides the heads as 8-way tensor parallelism does.
// Sequences are kept shorter the more heads there are. Throws InputError.
void use_model(std::string_view text, RunPlan& plan);

}  // namespace fla_verify
