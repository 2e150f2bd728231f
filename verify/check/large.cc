#include "verify/check/large.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "reference/tensor/error.h"
#include "verify/cases/distinct.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/random.h"
#include "verify/cases/serving.h"
#include "verify/check/checker/configurations.h"
#include "verify/check/suite/obligations.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

constexpr bool kSure = true;
constexpr double kMostElements = 1 << 28;  // about 1 GiB with the gradients

struct SeriesRow {
  std::string_view shape, regimes;
  std::vector<SizeStep> steps;
  bool tuned = false;
};

// A row without head sizes has the cheapest. GPUs have from about 40 to 150 multiprocessors: kernels split
// long sequences where sequences times heads are fewer, and choose other tiles where they are more.
const std::vector<SeriesRow> kRows{
    // The state outlives thousands of tokens here, so one that is rounded at each of them drifts.
    {"H=1", "gate=faint beta=small", {{1, 1100}, {1, 4200, kSure}, {1, 16500}, {1, 66000}, {1, 263000}}},
    {"H=16 group=3", "gate=mixed", {{2, 70}, {8, 260, kSure}, {8, 1100}, {16, 4200}}},
    {"H=16 group=2 K=128 V=128",
     "gate=trained keys=trained beta=trained values=trained cotangent=trained",
     {{1, 70}, {2, 260}, {8, 520}, {8, 2048}},
     /*tuned=*/true},
    {"H=2", "gate=weak dtype=fp16", {{9, 70}, {70, 70, kSure}, {300, 70}, {1100, 70}}},
    {"H=144", "gate=weak", {{1, 70}, {2, 260}}},
    {"lengths=1 H=2", "gate=weak", {{9, 300}, {40, 1100, kSure}, {140, 4200}}},
    {"H=2 group=2 K=128 V=128", "gate=faint", {{1, 260}, {1, 1024}, {1, 4096}, {1, 16384}, {1, 32768}}},
    {"lengths=1 H=16 group=2 K=128 V=128", "gate=mamba", {{2, 70}, {9, 520}, {20, 2100}}},
    {"H=16 group=2 K=128 V=128", "gate=weak", {{3, 1}, {16, 1}, {64, 1}, {160, 1}}},
    {"H=2",
     "gate=weak with=state_indices,A_log,dt_bias use_q_l2norm=true use_k_l2norm=true",
     {{20, 1}, {70, 1, kSure}, {300, 1}}},
};

// Engines choose the tiles of these calls by the batch too. A row keeps the features that the run explores,
// and has no series if none is left.
const std::vector<SeriesRow> kServingRows{
    {"H=2", "with=state_indices,num_accepted_tokens pool=padded", {{20, 4}, {140, 3, kSure}, {600, 2}}},
    {"lengths=1 H=2", "with=state_indices,num_accepted_tokens", {{20, 6}, {140, 4, kSure}, {600, 3}}},
    {"H=2",
     "with=state_indices output_token_states=true disable_state_update=true",
     {{20, 5}, {140, 2, kSure}, {600, 3}}},
    {"H=2", "with=state_indices,parent_tokens,token_state_indices", {{20, 8}, {140, 3, kSure}, {600, 3}}},
    {"H=2",
     "with=state_indices,final_state_indices,has_initial_state state_dtype=bf16",
     {{20, 1}, {140, 1, kSure}, {600, 1}}},
    {"lengths=1 H=2", "with=checkpoint_offsets checkpoint_interval=64", {{9, 300}, {40, 1100}, {140, 4200}}},
    {"H=16 group=2 K=128 V=128", "with=state_indices,num_accepted_tokens", {{2, 2}, {12, 4}, {56, 4}}},
    {"H=16 group=2 K=128 V=128",
     "with=state_indices output_token_states=true disable_state_update=true",
     {{2, 2}, {12, 4}, {56, 4}}},
};

// With `insist`, the row's regimes replace the case's own.
Case start_of(const SeriesRow& row, Case c, bool few_shapes, bool insist) {
  // Code that is compiled for each shape is shared with the suite.
  const bool shares = few_shapes && !row.shape.ends_with("V=128");
  const Case aimed = case_from(c.op(), fmt::format("{} {} {} {}", shares ? "" : "K=16 V=16", row.shape,
                                                   shares && row.shape == "H=1" ? "H=2" : "", row.regimes));
  for (const CaseKey& key : case_keys(c.op())) {
    const bool is_free = insist || c.is_default(key.name);
    const bool is_aim = key.is_shape() || key.name == "layout" || (is_free && !aimed.is_default(key.name));
    if (is_aim) c.set(key.name, aimed.gives(key.name) ? aimed.text(key.name) : "");
  }
  return c;
}

// Packed, the longest sequence lies among short ones. Nothing if the pins or limits make the case too large.
std::optional<Case> at_step(Case c, const SizeStep& step, const Space& space, const Limits& limits) {
  constexpr int64_t kShort = 200;
  std::vector<int64_t> lengths(step.sequences, step.longest);
  for (int64_t n = 0; c.packed() && n < step.sequences; ++n) {
    if (n != step.sequences / 2)
      lengths[n] = 1 + RandomKey(c.seed()).at(n).below(std::min(kShort, step.longest));
  }
  set_sequences(c.set(kDistinct, ""), lengths);
  if (!within(space, c)) return std::nullopt;
  c = inside(c, space, limits);
  return limits.admit(c) && elements_of(c) <= kMostElements ? std::optional(with_copies(c)) : std::nullopt;
}

double work_of(const Case& c) {
  return elements_of(c) * (c.op().quadratic ? static_cast<double>(longest_length(c)) : 1);
}

double expected_seconds(const Case& next, const Judged& last) {
  return last.kernel_seconds * work_of(next) / work_of(last.judged) +
         last.judge_seconds * work_of(originals_of(next)) / work_of(originals_of(last.judged));
}

// The size was our choice, so memory that runs out says nothing of the kernel.
void skip_if_out_of_memory(CaseReport& report) {
  std::string text = report.message;
  for (const Finding& finding : report.findings) text += finding.check == "error" ? finding.message : "";
  const auto says = [text = lowered(text)](const char* words) {
    return text.find(words) != std::string::npos;
  };
  constexpr const char* kSigns[] = {"out of memory", "memoryerror", "allocate memory", "bad_alloc",
                                    "lack of memory"};
  if (contains(report.tensors, Status::fail, &TensorVerdict::status)) return;
  if (!report.not_run && std::ranges::none_of(kSigns, says)) return;
  report = {.name = report.name,
            .op = report.op,
            .variant = report.variant,
            .message = "too large for the memory at hand"};
}

}  // namespace

std::chrono::duration<double> default_large_time() {
  const char* text = std::getenv("FLA_VERIFY_LARGE");
  const std::optional<double> seconds = text == nullptr || *text == '\0' ? 10 : parse_number<double>(text);
  if (seconds >= 0) return std::chrono::duration<double>(*seconds);
  throw InputError(fmt::format("FLA_VERIFY_LARGE is '{}'.", text), "it gives the seconds for large cases.",
                   "set it to a number such as 30, or to 0 for none.");
}

std::vector<Series> large_series(const Space& space, const std::vector<Limits>& variants,
                                 const std::function<Case()>& values) {
  Space uncapped = space;
  uncapped.longest = 0;
  std::vector<Series> all;
  std::vector<std::vector<std::optional<Case>>> seen;
  const auto add = [&](const SeriesRow& row, const Case& start, const Limits& limits) {
    if (!start.valid() || (row.shape.starts_with("lengths") && !start.packed())) return;
    const auto cases =
        mapped(row.steps, [&](const SizeStep& step) { return at_step(start, step, uncapped, limits); });
    if (contains(seen, cases) || !cases.front() || (start.packed() && !cases.front()->packed())) return;
    seen.push_back(cases);
    all.push_back({start, row.steps, limits, row.tuned});
  };
  for (const SeriesRow& row : kRows) {
    const Case start = start_of(row, values(), space.few_shapes, /*insist=*/false);
    for (const Limits& limits : variants) add(row, start, limits);
  }
  for (const SeriesRow& row : kServingRows) {
    const Case whole = with_needs(start_of(row, values(), space.few_shapes, /*insist=*/true));
    for (const Limits& limits : variants) {
      const Case start = with_serving_only(whole, explored_features(whole.op(), space, limits));
      if (!serving_features(start).empty()) add(row, start, limits);
    }
  }
  return all;
}

std::vector<Judged> run_series(Worker& worker, const Series& series, CheckSettings settings, Space space,
                               const LargeTime& time) {
  space.longest = 0;
  if (!settings.laws && settings.oracle) settings.laws = {kBatchInvariance};
  if (series.tuned && settings.autotune == kSpread) settings.autotune.clear();
  std::vector<Judged> done;
  Case taken = series.start;  // with the keys that the kernel turned out to need
  double spent = 0;
  for (const SizeStep& step : series.steps) {
    const std::optional<Case> next = at_step(taken, step, space, series.limits);
    if (time.stopped() || !next) break;
    const Case& c = *next;
    if (contains(done, c, &Judged::judged)) continue;
    if (!done.empty() && expected_seconds(c, done.back()) > (step.sure ? time.all : time.each - spent)) {
      time.cut_short();
      break;
    }
    Judged& judged = done.emplace_back(done.empty() ? worker.check_or_refit(c, settings, space)
                                                    : worker.check(c, settings));
    std::ranges::for_each(judged.reports, skip_if_out_of_memory);
    spent += judged.kernel_seconds + judged.judge_seconds;
    taken = Case::parse(judged.reports.front().name);
    const bool passed = contains(judged.reports, Status::pass, &CaseReport::status);
    if (!passed || std::ranges::any_of(judged.reports, is_failure, &CaseReport::status)) break;
    if (series.start.packed() && !taken.packed()) break;
  }
  return done;
}

}  // namespace fla_verify
