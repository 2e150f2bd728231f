// The cases that `bench` times by default.
#pragma once

#include <string>
#include <vector>

#include "verify/cases/case.h"

namespace fla_verify::cli {

struct BenchRow {
  std::string name;
  std::string line;
  bool backward = false;
  std::string form;  // the variant to time, in an implementation that has one of this name
};

// Model-sized cases for a GPU, and a small one for each operator on the CPU.
std::vector<BenchRow> bench_rows(bool gpu);

struct HardCase {
  std::string inputs;  // "steep gates, ragged"
  Case c;
};

// The case with as many tokens, and inputs that tempt a kernel to take a slow path: as far as the operator
// has them, steep gates in ragged sequences, and near-parallel keys that never decay.
std::vector<HardCase> hard_cases(const Case& plain);

}  // namespace fla_verify::cli
