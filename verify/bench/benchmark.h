// Verifies and times kernels.
//
// Most of the wall time goes to making tensors, moving them to and from workers, and the oracle. With several
// jobs that work overlaps, but none of it is running while a kernel is timed.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "verify/cases/case.h"
#include "verify/execute/implementation.h"
#include "verify/findings/report.h"

namespace fla_verify {

struct Contender {
  Implementation* implementation = nullptr;
  std::string variant;  // empty means the one that users get
};

// Every contender runs the full case.
struct Race {
  Case c;
  std::vector<Contender> contenders;
  bool gradients = true;
};

// Races whose times are to be compared, and so are taken one straight after another.
using Heat = std::vector<Race>;

// One pass of one contender: the forward alone, or the forward and the backward.
struct Measurement {
  CaseReport report;
  std::optional<Timing> timing;  // if it ran
  int64_t bytes_moved = 0;       // its arguments and results, once each

  bool verified() const { return timing && report.status == Status::pass; }
};

// The outcome of a race.
struct Benchmark {
  std::vector<Measurement> forward, both;  // by contender; `both` is empty without gradients
  std::string judged;                      // how much of the case the oracle saw
};

struct BenchmarkSettings {
  bool whole = false;  // whether the oracle judges all of a case, or Sample::affordable()
  int jobs = 1;        // races judged at once; above 1, different implementations also run side by side
  std::function<bool()> interrupted = [] { return false; };  // if so, the heat in hand is the last
};

// Seconds of wall time.
struct Phases {
  double making = 0, running = 0, timing = 0, judging = 0;
};

// Calls `done` for each heat in order, with an outcome for each of its races.
Phases benchmark(std::span<const Heat> heats, const BenchmarkSettings& settings,
                 const std::function<void(std::span<const Benchmark>)>& done);

}  // namespace fla_verify
