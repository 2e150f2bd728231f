// A whole run of `fuzz`.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "verify/check/run.h"

namespace fla_verify {

struct FuzzPlan : RunPlan {
  uint64_t seed = 0;
  std::optional<int64_t> cases;                         // for each operator
  std::optional<std::chrono::duration<double>> budget;  // whichever ends first; with neither, 60 seconds
  int64_t shard = 0, shards = 1;
  std::filesystem::path memory;  // the folder that remembers failures; empty for none
};

Report run_fuzz(const Opener& open, const FuzzPlan& plan);

}  // namespace fla_verify
