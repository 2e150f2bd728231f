#include "verify/judge/tolerance/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace fla_verify::tolerance {
namespace {

constexpr int64_t kMapColumns = 512;

// The groups' scores, read in the numbering of the whole result.
class Scores {
 public:
  Scores(const Rows& rows, std::span<const GroupVerdict> groups)
      : rows_(rows), groups_(groups), heads_per_group_(rows.heads() / static_cast<int64_t>(groups.size())) {}

  const GroupVerdict& group(int64_t head) const { return groups_[head / heads_per_group_]; }

  float row(int64_t row) const {
    return group(row / rows_.positions()).score.rows[row % (heads_per_group_ * rows_.positions())];
  }

  const Ratio& segment(int64_t index) const {
    const int64_t sequence = index / rows_.heads(), head = index % rows_.heads();
    return group(head).score.segments[sequence * heads_per_group_ + head % heads_per_group_];
  }

  const ChannelScore& channels(int64_t head) const {
    return group(head).score.channels[head % heads_per_group_];
  }

 private:
  const Rows& rows_;
  std::span<const GroupVerdict> groups_;
  int64_t heads_per_group_;
};

ErrorMap error_map(const Rows& rows, const Scores& scores) {
  ErrorMap map{.heads = rows.heads(), .positions = rows.positions()};
  map.positions_per_cell = std::max<int64_t>(1, (map.positions + kMapColumns - 1) / kMapColumns);
  map.cells.resize(map.heads * map.columns());
  for (int64_t row = 0; row < rows.count(); ++row) {
    float& cell =
        map.cells[row / map.positions * map.columns() + row % map.positions / map.positions_per_cell];
    cell = std::max(cell, scores.row(row));
  }
  return map;
}

// A segment that fails as a whole, with no failing row, is wrong from its first row to its last.
void locate_failure(const Rows& rows, const Scores& scores, TensorVerdict& verdict) {
  double worst = 0;
  for (std::size_t index = 0; index < rows.segments().size(); ++index) {
    const Segment& segment = rows.segments()[index];
    const double ratio = scores.segment(static_cast<int64_t>(index)).value;
    if (ratio <= 1 || scores.group(segment.head).status != Status::fail) continue;

    int64_t first = segment.begin, last = segment.end - 1, highest = segment.begin, failing = 0;
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      if (scores.row(row) > scores.row(highest)) highest = row;
      if (scores.row(row) <= 1) continue;
      if (failing++ == 0) first = row;
      last = row;
    }

    verdict.failing_rows += failing;
    verdict.failing_heads.push_back(segment.head);
    const ChannelScore& channels = scores.channels(segment.head);
    const auto locate = [&](int64_t row, int64_t channel) {
      Location location = rows.locate(segment, row);
      location.channel = channel;
      return location;
    };
    if (!verdict.first) {
      verdict.first = locate(first, channels.first);
      verdict.last = locate(last, channels.last);
    }
    if (ratio > worst) verdict.worst = locate(highest, channels.first == channels.last ? channels.first : -1);
    worst = std::max(worst, ratio);
  }
  std::vector<int64_t>& heads = verdict.failing_heads;
  std::ranges::sort(heads);
  heads.erase(std::unique(heads.begin(), heads.end()), heads.end());
}

// The group that speaks for the result: the worst failure, else an inconclusive one, else the worst pass.
const GroupVerdict& decisive(std::span<const GroupVerdict> groups) {
  return *std::ranges::max_element(groups, {}, [](const GroupVerdict& group) {
    return std::tuple(group.status == Status::fail, group.status == Status::inconclusive,
                      group.score.worst.value);
  });
}

// A result that has failed already keeps that test, and gains the note.
void fail_exactly(TensorVerdict& verdict, const std::string& note) {
  if (verdict.status == Status::fail) {
    verdict.note += (verdict.note.empty() ? "" : "; ") + note;
    return;
  }
  verdict.status = Status::fail;
  verdict.ratio.reset();
  verdict.precision_met.clear();
  verdict.test = "exact";
  verdict.note = note;
}

}  // namespace

TensorVerdict summarize(const Call& call, const Field& field, std::span<const GroupVerdict> groups) {
  const GroupVerdict& worst = decisive(groups);
  TensorVerdict verdict{.name = field.name, .status = worst.status, .note = worst.note, .cause = worst.cause};
  const Ratio& ratio = worst.score.worst;
  if (std::isfinite(ratio.value)) verdict.ratio = ratio.value;
  verdict.test = verdict.ratio ? ratio.test : "finite";

  double error = 0, signal = 0;
  int64_t live = 0, blind = 0;
  Precision met = Precision::fp64;
  for (const GroupVerdict& group : groups) {
    met = std::max(met, group.precision_met);
    error += group.error_energy;
    signal += group.signal_energy;
    live += group.score.live_rows;
    blind += group.score.blind_rows;
  }
  if (verdict.status == Status::pass) verdict.precision_met = name_of(met);
  verdict.relative_error = error == 0 ? 0 : std::sqrt(error / signal);
  verdict.blind_share = live == 0 ? 0 : static_cast<double>(blind) / static_cast<double>(live);

  const Rows rows(call, field);
  const Scores scores(rows, groups);
  for (const Segment& segment : rows.segments()) verdict.rows += segment.end - segment.begin;
  verdict.map = error_map(rows, scores);
  if (verdict.status == Status::fail) locate_failure(rows, scores, verdict);
  return verdict;
}

void check_idle_slots(const Call& call, const Field& field, const Tensor& result, TensorVerdict& verdict) {
  if (!call.pooled() || field.kind != Field::Kind::output || field.output->resumes.empty()) return;
  const Tensor& before = call.tensor(field.output->resumes);
  const int axis = field.axis("N");
  std::vector<bool> used(field.shape[axis]);
  for (const Sequence& sequence : call.sequences()) {
    if (sequence.state >= 0) used[sequence.state] = true;
  }

  for (int64_t slot = 0; slot < field.shape[axis]; ++slot) {
    if (used[slot]) continue;
    Tensor was = before.slice(axis, slot, slot + 1), now = result.slice(axis, slot, slot + 1);
    if (now.dtype() != was.dtype()) {
      was = was.cast(now.dtype()).cast(DType::fp64);
      now = now.cast(DType::fp64);
    }
    if (now.identical(was)) continue;
    fail_exactly(verdict, fmt::format("slot {} of the pool belongs to no sequence, but was changed", slot));
    return;
  }
}

void check_padding(const Call& call, const Field& field, const Tensor& result, TensorVerdict& verdict) {
  const int axis = field.axis("T");
  if (!call.packed() || field.kind != Field::Kind::gradient || axis < 0) return;
  const int64_t end = call.sequences().empty() ? 0 : call.sequences().back().end, T = field.shape[axis];
  if (end == T) return;
  const std::vector<double> padding = result.slice(axis, end, T).values();
  const auto wrong = std::ranges::find_if(padding, [](double value) { return value != 0; });
  if (wrong == padding.end()) return;
  fail_exactly(verdict,
               fmt::format("token {} lies past the last offset, so its gradient must be 0, but it holds "
                           "{:.3g}, which training would add to the weights",
                           end + (wrong - padding.begin()) * (T - end) / std::ssize(padding), *wrong));
}

}  // namespace fla_verify::tolerance
