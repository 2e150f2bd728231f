// Verifies and times kernels on one case.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "verify/cases/case.h"
#include "verify/report/report.h"
#include "verify/worker/implementation.h"

namespace fla_verify {

struct Contender {
  Implementation* implementation = nullptr;
  std::string variant;  // empty means the one that users get
};

// One pass of one contender: the forward alone, or the forward and the backward.
struct Measurement {
  CaseReport report;
  std::optional<Timing> timing;  // if it ran
  int64_t bytes_moved = 0;       // its arguments and results, once each

  bool verified() const { return timing && report.status == Status::pass; }
};

struct Benchmark {
  std::vector<Measurement> forward, both;  // by contender; `both` is empty without gradients
  std::string judged;                      // how much of the case the oracle saw
};

// Every contender runs the full case. The oracle judges Sample::affordable() of it, or all with `whole`.
Benchmark benchmark(const Case& c, std::span<const Contender> contenders, bool gradients, bool whole);

}  // namespace fla_verify
