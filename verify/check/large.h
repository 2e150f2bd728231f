// Cases of real size, where kernels choose other code. They come in series, each of which grows along one way
// for as long as the times measured so far say that its next case fits in the time that it has.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "verify/cases/space.h"
#include "verify/check/pool.h"

namespace fla_verify {

// FLA_VERIFY_LARGE, in seconds, or else 10. Throws InputError.
std::chrono::duration<double> default_large_time();

struct SizeStep {
  int64_t sequences, longest;
  bool sure = false;  // so that it does not depend on the machine's load, it may take a whole run's time
};

struct Series {
  Case start;  // whose sequences each step replaces
  std::span<const SizeStep> steps;
  Limits limits;
  bool tuned = false;  // whether an autotuner chooses as it does for users
};

// `values` gives each series the keys that it does not aim at.
std::vector<Series> large_series(const Space& space, const std::vector<Limits>& variants,
                                 const std::function<Case()>& values);

struct LargeTime {
  double each = 0, all = 0;         // seconds for one series, and for the run
  std::function<bool()> stopped;    // whether no further case may start
  std::function<void()> cut_short;  // told when a case is left out for want of time
};

// It ends at the first case that does not pass. One that only ran out of memory is skipped.
std::vector<Judged> run_series(Worker& worker, const Series& series, CheckSettings settings, Space space,
                               const LargeTime& time);

}  // namespace fla_verify
