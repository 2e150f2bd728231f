// A scenario is a list of a scheduler's steps, on requests that are numbered by their seats:
//
//   admit 0; admit 1; prefill 0:70 1:3; decode 1 - 0; draft 0:3/2 1:3/0; evict 1; resume 1; prefill 1:5
//
// docs/serving.md explains each.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fla_verify::scenarios {

inline constexpr int kSeats = 4;
inline constexpr int kMostDrafts = 4;  // tokens of one request in a draft, and so the slots of a seat
inline constexpr int kPadding = -1;    // the seat of a row that only fills the batch

struct Row {
  int seat = 0;
  int64_t tokens = 1;
  int64_t accepted = 1;  // of drafts: token accepted - 1 is the last to stand. The first always does

  bool operator==(const Row&) const = default;
};

struct Step {
  enum class Kind { admit, resume, evict, prefill, decode, draft, tree };

  Kind kind = Kind::admit;
  std::vector<Row> rows;

  bool calls_kernel() const { return kind >= Kind::prefill; }
  bool has_drafts() const { return kind >= Kind::draft; }
};

using Steps = std::vector<Step>;

std::string_view name_of(Step::Kind kind);
std::string to_text(const Steps& steps);

// Throws InputError if a step is malformed, or cannot come where it does.
Steps parse_steps(std::string_view text);

// What the steps so far allow.
class Schedule {
 public:
  bool allows(Step::Kind kind, int seat) const;

  // Without the rows that it does not allow; without any, if only padding is left.
  Step allowed_part(const Step& step) const;

  void apply(const Step& step);

 private:
  enum class Seat { free, waiting, running };  // a request runs once it has had a prefill

  std::array<Seat, kSeats> seats_{};
  bool has_prefix_ = false;  // in the cache
};

}  // namespace fla_verify::scenarios
