#pragma once

#include <string>
#include <vector>

#include "verify/findings/summary.h"
#include "verify/formats/files/binding.h"

namespace fla_verify {

struct Inspection {
  std::vector<Table> tables;  // the tensors with their ranges, then the values
  Facts facts;                // the call that they make, with every guess; or what keeps them from making one
};

// Holds one tensor in memory at a time, and then those of the call. Throws InputError only for a damaged
// file.
Inspection inspect(const Dump& dump, const BindSettings& settings, const std::string& name);

// "kda B=1 T=150 H=2 HV=4 K=64 V=64 scale=0.125 ..."
std::string describe_call(const Call& call);

}  // namespace fla_verify
