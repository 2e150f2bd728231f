#include "verify/judge/tolerance/group.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>

namespace fla_verify::tolerance {
namespace {

// The envelope is paid for only when in doubt. A stage's runs settle a ratio that lies outside its doubt.
struct Stage {
  int first_run, last_run;
  double clear_pass, clear_failure;
};

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr Stage kQuick{0, kFamilies, 0.5, kNever}, kFull{0, 6 * kFamilies, 1, 3};
constexpr Stage kFresh{6 * kFamilies, 18 * kFamilies, 1, 1};
constexpr Stage kStages[] = {kQuick, {0, 2 * kFamilies, 0.6, kNever}, kFull, kFresh};

constexpr std::size_t kMostEdges = 3;  // that are tried for one result

// A doubt about a finer precision than the declared one is worth fewer runs.
constexpr Stage kFinerStages[] = {kQuick, {0, 2 * kFamilies, 0.6, 1.5}, {0, kFull.last_run, 1, 1}};

// Few runs can miss a row's noise altogether, as when no chunk joins it to a large neighbour, but not the
// noise of a whole result. So they settle a failure only if the whole is this many sigmas off.
constexpr double kGross = 30;

// Honest error can carry a result this close to its type's largest value over the edge.
constexpr double kFits = 0.9;

// A finer precision is tried only if the errors are at most a share of the declared precision's noise. Less
// is left of an error once its storage is forgiven.
struct Finer {
  Precision precision;
  double share, forgiven_share;
};

constexpr Finer kFiner[] = {
    {Precision::fp64, 1e-3, 0}, {Precision::fp32, 0.05, 0.01}, {Precision::tf32, 0.25, 0.1}};

double sum(const std::vector<double>& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

// Empty unless an intermediate of this size may overflow.
std::string fp16_overflow(double peak) {
  const double largest = format_of(Precision::fp16).largest;
  if (!(peak > largest / 2)) return {};
  return fmt::format(
      "fp16 overflow of an intermediate, which reaches {:.3g} here while fp16 ends at {}. "
      "Keep it in fp32, or scale it",
      peak, largest);
}

// What one candidate gave for one result.
struct Answer {
  // The noise includes the rounding of a result to the kernel's precision, but not to a coarser type.
  const Errors& error_at(Precision precision) const {
    return precision_of(stored) > precision ? beyond_storage : error;
  }

  DType stored = DType::fp32;
  Errors error, beyond_storage;
  double error_energy = 0;
};

using Answers = std::vector<std::optional<Answer>>;  // follows Call::results()

class Group {
 public:
  Group(Call call, int threads) : call_(std::move(call)), threads_(threads), exact_(evaluate_oracle(call_)) {
    for (const Field& field : call_.results()) views_.emplace_back(call_, field, exact_.at(field.name));
  }

  void measure_ahead() { evidence(noise_at(call_.default_precision()), 0, kQuick); }

  // The candidates are those of the call whose group `h` this is.
  std::vector<std::vector<GroupVerdict>> judge_all(const Call& whole, int64_t h,
                                                   std::span<const Candidate> candidates) {
    const std::vector<Answers> answers = read_answers(whole, h, candidates);
    exact_.clear();
    std::vector<std::vector<GroupVerdict>> verdicts(candidates.size());
    for (std::size_t c = 0; c < candidates.size(); ++c)
      verdicts[c] = judge(answers[c], candidates[c].precision);
    return verdicts;
  }

 private:
  NoisyRuns& noise_at(Precision precision) {
    if (clean_.empty()) clean_ = evaluate_chunked(call_, {});
    return noise_.try_emplace(precision, call_, views_, clean_, precision, threads_).first->second;
  }

  // One for each of Call::results().
  std::vector<GroupVerdict> judge(const Answers& answers, Precision precision) {
    std::vector<GroupVerdict> verdicts(answers.size());
    for (std::size_t result = 0; result < answers.size(); ++result) {
      if (!answers[result]) continue;
      verdicts[result] = judge(answers, result, precision, kStages);
      if (verdicts[result].status == Status::fail)
        try_edges(*answers[result], result, precision, verdicts[result]);
    }
    if (call_.op().slow) return verdicts;
    for (const Field::Kind kind : {Field::Kind::output, Field::Kind::gradient})
      try_finer_precisions(answers, precision, kind, verdicts);
    return verdicts;
  }

  GroupVerdict judge(const Answers& answers, std::size_t result, Precision precision,
                     std::span<const Stage> stages) {
    const Answer& answer = *answers[result];
    NoisyRuns& noise = noise_at(precision);

    GroupVerdict verdict{.precision_met = precision,
                         .error_energy = answer.error_energy,
                         .signal_energy = sum(views_[result].signal().power)};
    const bool finite = std::isfinite(answer.error_energy);
    bool lost = is_drowned(noise, kQuick) && is_drowned(noise, kFull);
    for (const Stage& stage : stages) {
      verdict.score =
          score(evidence(noise, result, stage), answer.error_at(precision), precision, answer.stored);
      const double ratio = verdict.score.worst.value;
      if (ratio > 1 && stage.last_run >= kFull.last_run) lost |= is_drowned(noise, stage);
      if (verdict.score.overall > kGross && stage.last_run > kQuick.last_run) break;
      if (!finite || lost || ratio <= stage.clear_pass || ratio > stage.clear_failure) break;
    }

    const bool within = verdict.score.worst.value <= 1;
    if (const std::string overflow = exact_overflow(answers, result); !within && !overflow.empty()) {
      verdict.status = Status::inconclusive;
      verdict.note = overflow;
    } else if (!finite) {
      verdict.status = Status::fail;
      verdict.note = fmt::format("not finite, although the exact result is at most {:.3g}",
                                 views_[result].signal().peak);
      if (evidence(noise, result, kQuick).fp16_range) verdict.cause = fp16_overflow(noise.peak());
      if (!verdict.cause.empty()) verdict.note += "; likely cause: " + verdict.cause;
    } else if (lost || !verdict.score.noise_finite) {
      verdict.status = Status::inconclusive;
      verdict.note =
          fmt::format("honest {} rounding drowns {}, so a wrong kernel could not be told from a right one",
                      name_of(precision), call_.results()[lost ? 0 : result].name);
    } else {
      verdict.status = within ? Status::pass : Status::fail;
    }
    return verdict;
  }

  // Where a key repeats, rounding can err far more at a chunk's edge than a few tokens from it, and the
  // shifted grids put edges at few tokens. So a row that fails narrowly is measured with an edge beside it.
  // fp32's noise is magnified for kernels that go token by token, and needs no edges.
  void try_edges(const Answer& answer, std::size_t result, Precision precision, GroupVerdict& verdict) {
    const Rows& rows = views_[result].rows();
    if (!rows.per_token() || precision < Precision::tf32 || verdict.score.worst.value > kFull.clear_failure)
      return;
    NoisyRuns& noise = noise_.at(precision);
    std::vector<const Edge*> edges;
    Score latest = verdict.score;
    while (latest.worst.value > 1) {
      const int64_t row = std::ranges::max_element(latest.rows) - latest.rows.begin();
      if (latest.rows[row] <= 1 || edges.size() == kMostEdges) return;
      const auto segment = std::ranges::find_if(
          rows.segments(), [&](const Segment& some) { return some.begin <= row && row < some.end; });
      edges.push_back(&noise.edge_at(result, row - segment->begin));
      Evidence with_edges = evidence(noise, result, kFresh);
      with_edges.edges = edges;
      latest = score(with_edges, answer.error_at(precision), precision, answer.stored);
      if (!latest.noise_finite || latest.rows[row] > 1) return;
    }
    verdict.score = std::move(latest);
    verdict.status = Status::pass;
  }

  // The outputs come from one kernel and the gradients from another, and most of a kernel's results must
  // make a precision plausible. One small error may be chance, and a gate's gradient may have no more noise
  // in bf16 than in fp32.
  void try_finer_precisions(const Answers& answers, Precision declared, Field::Kind kind,
                            std::vector<GroupVerdict>& verdicts) {
    std::vector<std::size_t> passed;
    for (std::size_t result = 0; result < answers.size(); ++result) {
      if (call_.results()[result].kind == kind && verdicts[result].status == Status::pass)
        passed.push_back(result);
    }
    for (const Finer& option : kFiner) {
      const Precision finer = option.precision;
      const auto plausible = [&](std::size_t result) {
        const Answer& answer = *answers[result];
        if (finer == Precision::fp64 && answer.stored != DType::fp64) return false;
        const double share = precision_of(answer.stored) > finer ? option.forgiven_share : option.share;
        return sum(answer.error_at(finer).rows.square) <=
               squared(share) * verdicts[result].score.noise_energy;
      };
      // tf32's truncation costs more than fp16's rounding.
      const bool is_finer = finer < declared && (finer != Precision::tf32 || declared == Precision::bf16);
      if (!is_finer || 2 * std::ranges::count_if(passed, plausible) <= std::ssize(passed)) continue;
      std::erase_if(passed, [&](std::size_t result) {
        const bool met = judge(answers, result, finer, kFinerStages).status == Status::pass;
        if (met) verdicts[result].precision_met = finer;
        return met;
      });
    }
  }

  std::vector<Answers> read_answers(const Call& whole, int64_t h,
                                    std::span<const Candidate> candidates) const {
    std::vector<Answers> answers(candidates.size());
    for (std::size_t result = 0; result < call_.results().size(); ++result) {
      const Field& field = call_.results()[result];
      const Tensor& truth = exact_.at(field.name);
      const Views& views = views_[result];

      for (std::size_t c = 0; c < candidates.size(); ++c) {
        std::optional<Answer>& answer = answers[c].emplace_back();
        const auto given = candidates[c].results.find(field.name);
        if (given == candidates[c].results.end()) continue;
        const Tensor values = whole.group_of(whole.results()[result], given->second, h);
        answer = Answer{values.dtype(), views.errors(values, truth)};
        answer->error_energy = sum(answer->error.rows.square);
        if (precision_of(values.dtype()) > std::min(candidates[c].precision, Precision::fp32))
          answer->beyond_storage = views.errors(values, truth, /*forgive_storage=*/true);
      }
    }
    return answers;
  }

  static Evidence evidence(NoisyRuns& noise, std::size_t result, const Stage& stage) {
    return noise.evidence(result, stage.first_run, stage.last_run);
  }

  // A case is drowned when its main output is. Blind gradients only weaken a pass.
  static bool is_drowned(NoisyRuns& noise, const Stage& stage) { return drowned(evidence(noise, 0, stage)); }

  // Why no kernel could give this result, if so. A gradient is formed from the outputs and beside the other
  // gradients, so their overflow excuses it too.
  std::string exact_overflow(const Answers& answers, std::size_t result) const {
    const std::vector<Field>& fields = call_.results();
    for (std::size_t other = 0; other < fields.size(); ++other) {
      if (fields[result].kind == Field::Kind::output && fields[other].kind != Field::Kind::output) continue;
      const DType stored = answers[other] ? answers[other]->stored : fields[other].dtype;
      const double peak = views_[other].signal().peak;
      if (!(peak <= kFits * format_of(precision_of(stored)).largest)) {
        return fmt::format("the exact {} reaches {:.3g}, too large for {}", fields[other].name, peak,
                           name_of(stored));
      }
    }
    return {};
  }

  Call call_;
  int threads_;
  Tensors exact_;  // until the answers are read
  std::vector<Views> views_;
  Tensors clean_;  // noise is measured against this, so that a bug in the noise model cannot widen a limit
  std::map<Precision, NoisyRuns> noise_;
};

}  // namespace

std::vector<std::vector<GroupVerdict>> judge_group(const Call& call, int64_t h,
                                                   std::span<const Candidate> candidates, int threads) {
  return Group(call.group(h), threads).judge_all(call, h, candidates);
}

FinishJudging begin_judging(const Call& call, int threads) {
  const auto group = std::make_shared<Group>(call, threads);
  group->measure_ahead();
  return
      [call, group](std::span<const Candidate> candidates) { return group->judge_all(call, 0, candidates); };
}

}  // namespace fla_verify::tolerance
