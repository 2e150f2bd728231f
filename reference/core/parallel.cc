#include "reference/core/parallel.h"

#include <omp.h>

namespace fla_verify::tolerance {

int affordable_threads(const Call& call, double bytes) {
  constexpr double kBytesPerElement = 32;      // of results: clean and noisy in fp64, and the work between
  constexpr double kTapeBytesPerToken = 80e3;  // where a token reaches all earlier ones
  double elements = 1;
  for (const Field& field : call.results()) elements += static_cast<double>(element_count(field.shape));
  double group_bytes = kBytesPerElement * elements / static_cast<double>(call.size("H"));
  int64_t longest = 0;
  for (const Sequence& sequence : call.sequences()) longest = std::max(longest, sequence.length());
  if (call.op().quadratic) group_bytes += kTapeBytesPerToken * static_cast<double>(longest);
  return static_cast<int>(std::clamp<double>(bytes / group_bytes, 1, omp_get_max_threads()));
}

}  // namespace fla_verify::tolerance
