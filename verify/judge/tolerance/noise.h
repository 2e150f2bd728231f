// Measures how far honest rounding moves each result, by running the chunked form with random rounding.
#pragma once

#include <optional>
#include <vector>

#include "reference/core/call.h"
#include "verify/judge/tolerance/evidence.h"

namespace fla_verify::tolerance {

// Noisy runs of one call at one precision, made on demand. Run r is the same whenever it is made.
class NoisyRuns {
 public:
  // `views` follows Call::results(), and `clean` is the chunked form without rounding. All must outlive this.
  NoisyRuns(const Call& call, const std::vector<Views>& views, const Tensors& clean, Precision precision,
            int threads);

  // The errors of one result in runs [first, last).
  std::span<const Errors> errors(std::size_t result, int first, int last);

  // Of one result. These runs are made anew for each call.
  EdgeRuns with_edge_at(std::size_t result, int64_t token) const;

  bool has_fp16_range() const;  // whether the rounded values underflow and overflow as fp16's do

  // The largest value that the first run of any family has to round. It costs those runs again.
  double peak();

 private:
  void extend_to(int count);

  const Call& call_;
  const std::vector<Views>& views_;
  const Tensors& clean_;
  Precision precision_;
  int threads_;
  std::vector<std::vector<Errors>> errors_;  // [result][run]
  std::optional<double> peak_;
};

}  // namespace fla_verify::tolerance
