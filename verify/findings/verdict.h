// What judging one result tensor finds.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

// A tensor is pass, fail, skipped or inconclusive; a case may also be crash or timeout.
enum class Status { pass, fail, crash, timeout, skipped, inconclusive };

inline constexpr std::array<std::string_view, 6> kStatusNames{"pass",    "fail",    "crash",
                                                              "timeout", "skipped", "inconclusive"};

inline std::string_view name_of(Status status) { return kStatusNames.at(static_cast<std::size_t>(status)); }
inline bool is_failure(Status s) { return s == Status::fail || s == Status::crash || s == Status::timeout; }
inline bool is_conclusive(Status s) { return s == Status::pass || is_failure(s); }

// A row of a result: one token of one head, or one row of a state. -1 marks an axis that it lacks.
struct Location {
  int64_t sequence = -1;
  int64_t head = -1;
  int64_t token = -1;    // from the start of its sequence
  int64_t row = -1;      // of a state
  int64_t channel = -1;  // where one column is wrong
};

// Error over limit, by head and position, for pictures and for telling a jump from a drift. Positions are
// the B * T tokens in memory order, or the N * K rows of a state. A cell holds the worst of its positions,
// and infinity for a non-finite value.
struct ErrorMap {
  int64_t heads = 0, positions = 0, positions_per_cell = 1;
  std::vector<float> cells;  // [heads, columns()]

  int64_t columns() const { return (positions + positions_per_cell - 1) / positions_per_cell; }
};

struct TensorVerdict {
  std::string name;
  Status status = Status::skipped;
  std::optional<double> ratio;  // the worst error over its limit; none if not finite or not judged
  std::string test;             // the one that gave the ratio: "row", "rms", "slope", "finite" or "exact"
  std::string note;             // why it is skipped or inconclusive, or what else is known of a failure

  // Of a failure. `first` and `last` bound the failing rows of the first sequence and head that have any.
  std::optional<Location> first, last, worst;
  std::vector<int64_t> failing_heads;
  int64_t rows = 0, failing_rows = 0;

  double blind_share = 0;     // of the rows that are not exactly zero, those that could be zeroed unnoticed
  double relative_error = 0;  // RMS error over RMS value, for the whole tensor: the usual test
  std::string precision_met;  // of a pass: the finest precision whose limits it also meets
  ErrorMap map;
  std::string cause;  // of a failure, where the noisy runs show one; the note tells it too
};

}  // namespace fla_verify
