// The cases that `bench` times by default.
#pragma once

#include <string>
#include <vector>

namespace fla_verify::cli {

struct BenchRow {
  std::string name;
  std::string line;
  bool backward = false;
  std::string form;  // the variant to time, in an implementation that has one of this name
};

// Model-sized cases for a GPU, and a small one for each operator on the CPU.
std::vector<BenchRow> bench_rows(bool gpu);

}  // namespace fla_verify::cli
