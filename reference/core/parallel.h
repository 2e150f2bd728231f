#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <exception>

#include "reference/core/evaluate.h"

namespace fla_verify {

// How many of the call's head groups, or runs of one, may be worked on at once in this much memory.
inline int affordable_threads(const Call& call, double bytes) {
  constexpr double kBytesPerElement = 32;      // of results: clean and noisy in fp64, and the work between
  constexpr double kTapeBytesPerToken = 80e3;  // where a token reaches all earlier ones
  double elements = 1;
  for (const Field& field : call.results()) elements += static_cast<double>(element_count(field.shape));
  double group_bytes =
      kBytesPerElement * elements * call.op().evaluator->runs_at_once() / static_cast<double>(call.groups());
  if (call.op().quadratic) group_bytes += kTapeBytesPerToken * static_cast<double>(call.longest());
  return static_cast<int>(std::clamp<double>(bytes / group_bytes, 1, omp_get_max_threads()));
}

// Calls work(0) ... work(count - 1) on at most `threads` threads, and passes an exception on to the caller.
// With one thread or one item, parallel loops inside `work` still get every core.
template <class Work>
void parallel_for(int64_t count, int threads, Work work) {
  const int team = static_cast<int>(std::clamp<int64_t>(count, 1, threads));
  std::exception_ptr error;
#pragma omp parallel for schedule(dynamic) num_threads(team) if (team > 1)
  for (int64_t i = 0; i < count; ++i) {
    try {
      work(i);
    } catch (...) {
#pragma omp critical(fla_verify_parallel_for)
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace fla_verify
