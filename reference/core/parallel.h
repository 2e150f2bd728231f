#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>

#include "reference/core/call.h"

namespace fla_verify::tolerance {

// How many of the call's head groups, or runs of one, may be worked on at once in this much memory.
int affordable_threads(const Call& call, double bytes);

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

}  // namespace fla_verify::tolerance
