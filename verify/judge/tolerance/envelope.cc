// Judges a call group by group, joins the groups' verdicts on each result, and says where it is wrong.
#include "verify/judge/tolerance/envelope.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <map>

#include "reference/core/parallel.h"
#include "reference/core/serving.h"
#include "reference/tensor/error.h"
#include "verify/judge/tolerance/group.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using namespace tolerance;

constexpr double kMemoryBytes = 1.15e9, kMemoryBytesPerThread = 0.5e9;  // whichever is more
constexpr int64_t kMapColumns = 512, kLongSequence = 1024;

// The groups' scores, in the numbering of the whole result. Only a failing group's segments keep their
// ratios.
Score joined(const Rows& rows, std::span<const GroupVerdict> groups) {
  const int64_t heads = rows.heads() / std::ssize(groups);  // in a group
  Score whole;
  for (const GroupVerdict& group : groups) {
    append(whole.rows, group.score.rows);
    append(whole.channels, group.score.channels);
  }
  for (int64_t index = 0; index < std::ssize(rows.segments()); ++index) {
    const int64_t sequence = index / rows.heads(), head = index % rows.heads();
    const GroupVerdict& group = groups[head / heads];
    whole.segments.push_back(
        group.status == Status::fail ? group.score.segments[sequence * heads + head % heads] : Ratio());
  }
  return whole;
}

ErrorMap error_map(const Rows& rows, const Score& scores) {
  ErrorMap map{.heads = rows.heads(), .positions = rows.positions()};
  map.positions_per_cell = std::max<int64_t>(1, (map.positions + kMapColumns - 1) / kMapColumns);
  map.cells.resize(map.heads * map.columns());
  for (int64_t row = 0; row < rows.count(); ++row) {
    float& cell =
        map.cells[row / map.positions * map.columns() + row % map.positions / map.positions_per_cell];
    cell = std::max(cell, scores.rows[row]);
  }
  return map;
}

// A segment that fails as a whole, with no failing row, is wrong from its first row to its last.
void locate_failure(const Rows& rows, const Score& scores, TensorVerdict& verdict) {
  double worst = 0;
  for (std::size_t index = 0; index < rows.segments().size(); ++index) {
    const Segment& segment = rows.segments()[index];
    const double ratio = scores.segments[index].value;
    if (ratio <= 1) continue;

    int64_t first = segment.begin, last = segment.end - 1, highest = segment.begin, failing = 0;
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      if (scores.rows[row] > scores.rows[highest]) highest = row;
      if (scores.rows[row] <= 1) continue;
      if (failing++ == 0) first = row;
      last = row;
    }

    verdict.failing_rows += failing;
    verdict.failing_heads.push_back(segment.head);
    const ChannelScore& channels = scores.channels[segment.head];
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
  const Score scores = joined(rows, groups);
  for (const Segment& segment : rows.segments()) verdict.rows += segment.end - segment.begin;
  verdict.map = error_map(rows, scores);
  if (verdict.status == Status::fail) locate_failure(rows, scores, verdict);
  return verdict;
}

// A slot of a state pool that gets no store must stay as it was.
void check_idle_slots(const Call& call, const Field& field, const Tensor& result, TensorVerdict& verdict) {
  if (!call.pooled() || field.kind != Field::Kind::output || field.output->resumes.empty()) return;
  const Tensor& before = call.tensor(field.output->resumes);
  const int axis = field.axis("N");
  std::vector<bool> used(field.shape[axis]);
  for (const StateStore& store : state_stores(call, field)) used[store.position] = true;

  for (int64_t slot = 0; slot < field.shape[axis]; ++slot) {
    if (used[slot]) continue;
    Tensor was = before.slice(axis, slot, slot + 1), now = result.slice(axis, slot, slot + 1);
    if (now.dtype() != was.dtype()) {
      was = was.cast(now.dtype()).cast(DType::fp64);
      now = now.cast(DType::fp64);
    }
    if (now.identical(was)) continue;
    fail_exactly(verdict, fmt::format("slot {} of the pool {}, but was changed", slot,
                                      call.serving() ? "is not to be stored to" : "belongs to no sequence"));
    return;
  }
}

// A gradient must be zero for the tokens past the last offset.
void check_padding(const Call& call, const Field& field, const Tensor& result, TensorVerdict& verdict) {
  const int axis = field.axis("T");
  if (!call.packed() || field.kind != Field::Kind::gradient || axis < 0) return;
  const int64_t end = call.sequences().back().end, T = field.shape[axis];
  if (end >= T) return;
  const std::vector<double> padding = result.slice(axis, end, T).values();
  const auto wrong = std::ranges::find_if(padding, [](double value) { return value != 0; });
  if (wrong == padding.end()) return;
  fail_exactly(verdict,
               fmt::format("token {} lies past the last offset, so its gradient must be 0, but it holds "
                           "{:.3g}, which training would add to the weights",
                           end + (wrong - padding.begin()) * (T - end) / std::ssize(padding), *wrong));
}

void check_results(const Call& call, const Candidate& candidate) {
  for (const Field& field : call.results()) {
    const auto given = candidate.results.find(field.name);
    if (given == candidate.results.end()) continue;
    const Tensor& tensor = given->second;
    if (tensor.shape() == field.shape && is_floating(tensor.dtype())) continue;
    throw InputError(
        fmt::format("{}: the result {} is {} {}", call.op().name, field.name, name_of(tensor.dtype()),
                    to_string(tensor.shape())),
        fmt::format("these inputs give a floating-point {} of shape {}", field.name, to_string(field.shape)),
        fmt::format("give it the axes [{}]", fmt::join(field.axes, ", ")));
  }
}

// Whether two head groups have the same arguments and results, as copies do, and so the same verdicts.
bool are_alike(const Call& call, std::span<const Candidate> candidates, int64_t g, int64_t h) {
  const auto agree = [&](const std::vector<Field>& fields, const Tensors& tensors) {
    return std::ranges::all_of(fields, [&](const Field& field) {
      const auto given = tensors.find(field.name);
      return given == tensors.end() ||
             call.group_of(field, given->second, g).identical(call.group_of(field, given->second, h));
    });
  };
  return agree(call.arguments(), call.tensors()) &&
         std::ranges::all_of(candidates, [&](auto& one) { return agree(call.results(), one.results); });
}

// With few groups, the threads are better spent on the noisy runs of each.
void judge_groups(const Call& call, std::span<const Candidate> candidates, const std::vector<int64_t>& groups,
                  std::vector<GroupVerdicts>& found) {
  const int64_t count = std::ssize(groups);
  const int threads =
      affordable_threads(call, std::max(kMemoryBytes, kMemoryBytesPerThread * omp_get_max_threads()));
  const bool across_groups = count >= std::min(threads, kFamilies);
  if (!across_groups && count > 1 && threads >= 2 * kFamilies && call.longest() >= kLongSequence) {
    // There are threads for both. OpenMP does not nest, so each group gets a team of its own.
    const auto judge_one = [&, team = static_cast<int>(threads / count)](int64_t h) {
      omp_set_num_threads(team);
      found[h] = judge_group(call, h, candidates, team);
    };
    auto teams = mapped(groups, [&](int64_t h) { return std::async(std::launch::async, judge_one, h); });
    for (std::future<void>& team : teams) team.get();
  } else {
    parallel_for(count, across_groups ? threads : 1, [&](int64_t i) {
      found[groups[i]] = judge_group(call, groups[i], candidates, across_groups ? 1 : threads);
    });
  }
}

}  // namespace

std::vector<std::vector<TensorVerdict>> judge(const Call& call, std::span<const Candidate> candidates) {
  return judge_the_rest(call, candidates, std::vector<GroupVerdicts>(call.groups()));
}

std::vector<std::vector<TensorVerdict>> judge_the_rest(const Call& call,
                                                       std::span<const Candidate> candidates,
                                                       std::vector<GroupVerdicts> found) {
  for (const Candidate& candidate : candidates) check_results(call, candidate);

  constexpr std::size_t kMostOriginals = 4;  // that a group is compared with
  std::vector<int64_t> originals;
  std::map<int64_t, int64_t> original_of;
  for (int64_t h = 0; h < call.groups(); ++h) {
    if (!found[h].empty()) continue;
    const auto is_alike = [&](int64_t g) { return are_alike(call, candidates, g, h); };
    if (const int64_t* original = first_where(first_n(originals, kMostOriginals), is_alike)) {
      original_of[h] = *original;
    } else {
      originals.push_back(h);
    }
  }
  judge_groups(call, candidates, originals, found);
  for (const auto& [copy, original] : original_of) found[copy] = found[original];

  std::vector<std::vector<TensorVerdict>> verdicts(candidates.size());
  for (std::size_t c = 0; c < candidates.size(); ++c) {
    for (std::size_t result = 0; result < call.results().size(); ++result) {
      const Field& field = call.results()[result];
      const auto given = candidates[c].results.find(field.name);
      if (given == candidates[c].results.end()) {
        verdicts[c].push_back({.name = field.name, .note = "not given"});
        continue;
      }
      std::vector<GroupVerdict> parts;
      parts.reserve(found.size());
      for (auto& group : found) parts.push_back(std::move(group[c][result]));
      TensorVerdict& verdict = verdicts[c].emplace_back(summarize(call, field, parts));
      check_idle_slots(call, field, given->second, verdict);
      check_padding(call, field, given->second, verdict);
    }
  }
  return verdicts;
}

std::vector<TensorVerdict> judge(const Call& call, const Candidate& candidate) {
  return std::move(judge(call, std::span(&candidate, 1)).front());
}

}  // namespace fla_verify
