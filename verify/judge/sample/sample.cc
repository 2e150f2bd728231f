#include "verify/judge/sample/sample.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <map>
#include <numeric>

#include "reference/core/parallel.h"
#include "verify/cases/distinct.h"
#include "verify/judge/sample/stretches.h"
#include "verify/judge/tolerance/group.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using namespace tolerance;

using Candidates = std::shared_future<std::vector<Candidate>>;

constexpr int64_t kAtOnce = 32;  // stretches whose true results are held

constexpr double kSurelyAllowed = 64;  // roundoffs of a kernel's sums, by the rule's floors alone

// How wrong a result is within a stretch, as RMS error over RMS value: over all its rows, in the worst row
// against all rows and against itself, and in the worst channel.
using Deviation = std::array<double, 4>;
using Deviations = std::map<std::pair<std::size_t, std::string>, Deviation>;  // by candidate and result

double mean(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

Deviation deviation_of(const Views& views, const Errors& errors) {
  const auto relative = [](double square, double power) {
    return square == 0 ? 0 : std::sqrt(ratio_of(square, power));
  };
  const std::vector<double>&rows = errors.rows.square, &power = views.signal().power;
  const double mean_power = mean(power);
  Deviation deviation{relative(mean(rows), mean_power), relative(std::ranges::max(rows), mean_power)};
  for (std::size_t row = 0; row < rows.size() && views.rows().width() > 1; ++row)
    deviation[2] = std::max(deviation[2], relative(rows[row], power[row]));
  for (std::size_t channel = 0; channel < errors.channels.square.size(); ++channel) {
    deviation[3] =
        std::max(deviation[3], relative(errors.channels.square[channel], views.channel_power()[channel]));
  }
  return deviation;
}

// One head group.
class Sample {
 public:
  Sample(const Call& whole, int64_t h, int threads)
      : whole_(whole), h_(h), threads_(threads), call_(whole.group(h)), stretches_(call_) {}

  // Nothing if the whole group must be judged.
  GroupVerdicts judge(const Candidates& candidates) && {
    for (int64_t end = stretches_.count(); end > 0; end -= kAtOnce) {
      compare(std::max<int64_t>(end - kAtOnce, 0), end, candidates);
      if (candidates_.empty()) return {};
    }
    verdicts_.assign(candidates_.size(), std::vector<GroupVerdict>(call_.results().size()));
    for (const int64_t end : {stretches_.count() - 1, int64_t{0}}) {
      if (!passes_around(end)) return {};
    }
    for (int64_t next = most_doubtful(); next >= 0; next = most_doubtful()) {
      if (!passes_around(next)) return {};
    }
    return std::move(verdicts_);
  }

 private:
  struct Compared {
    Deviations deviations;
    Tensors of_weights;  // its share of their gradients
    bool judged = false;
  };
  struct Truth {
    Tensors results;
    std::map<std::string, Views> views;
  };

  void compare(int64_t begin, int64_t end, const Candidates& candidates) {
    std::vector<Truth> truths(end - begin);
    for (int64_t index = end - 1; index >= begin; --index)
      truths[index - begin].results = stretches_.evaluate(index);
    parallel_for(end - begin, threads_, [&](int64_t i) {
      const Call part = stretches_.call_of(begin + i, begin + i);
      for (const auto& [name, truth] : truths[i].results) {
        const Field& field = *part.find_field(name);
        if (field.is_shared()) compared_[begin + i].of_weights[name] = truth;
        if (field.per_token()) truths[i].views.try_emplace(name, part, field, truth);
      }
    });

    // The ends are sure to be judged, so that is begun for as long as the kernels have not answered.
    for (const int64_t index : {stretches_.count() - 1, int64_t{0}}) {
      const bool is_waiting = candidates.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
      if (is_waiting && index >= begin && !begun_.contains(index))
        begun_[index] = begin_judging(stretches_.call_of(index, index), threads_);
    }
    if (candidates_.empty()) candidates_ = mapped(candidates.get(), [&](auto& c) { return in_group(c); });

    parallel_for(end - begin, threads_, [&](int64_t i) {
      const Call part = stretches_.call_of(begin + i, begin + i);
      for (std::size_t c = 0; c < candidates_.size(); ++c) {
        for (const auto& [name, given] : stretches_.share_of(begin + i, begin + i, candidates_[c].results)) {
          const Tensor& truth = truths[i].results.at(name);
          const Views& views =
              truths[i].views.try_emplace(name, part, *part.find_field(name), truth).first->second;
          const bool is_coarser = precision_of(given.dtype()) > candidates_[c].precision;
          compared_[begin + i].deviations[{c, name}] =
              deviation_of(views, views.errors(given, truth, /*forgive_storage=*/is_coarser));
        }
      }
    });
  }

  Candidate in_group(Candidate candidate) const {
    for (auto& [name, tensor] : candidate.results)
      tensor = whole_.group_of(*whole_.find_field(name), tensor, h_);
    return candidate;
  }

  // The stretch that is furthest past what is allowed, or -1.
  int64_t most_doubtful() {
    int64_t worst = -1;
    double furthest = 1;
    for (int64_t index = 0; index < stretches_.count(); ++index) {
      if (compared_[index].judged) continue;
      for (const auto& [key, deviation] : compared_[index].deviations) {
        const double least =
            kSurelyAllowed *
            format_of(std::min(candidates_[key.first].precision, Precision::fp32)).unit_roundoff;
        for (std::size_t i = 0; i < deviation.size(); ++i) {
          const double past = ratio_of(deviation[i], std::max(allowed_[key][i], least));
          if (past > furthest) std::tie(worst, furthest) = std::pair(index, past);
        }
      }
    }
    return worst;
  }

  // It gives up at a quarter of the group, where the whole costs little more.
  bool passes_around(int64_t index) {
    const auto is_beside = [&](int64_t other) {
      return other >= 0 && other < stretches_.count() &&
             stretches_.sequence_of(other) == stretches_.sequence_of(index);
    };
    for (int64_t first = index, last = index; !compared_[index].judged && !passes(first, last);) {
      const int64_t count = last - first + 1;
      for (int64_t step = 0; step < 2 * count; ++step) {
        if (is_beside(first - 1)) --first;
        if (is_beside(last + 1)) ++last;
      }
      if (last - first + 1 == count || 4 * (last - first + 1) > stretches_.count()) return false;
    }
    return true;
  }

  bool passes(int64_t first, int64_t last) {
    const Call part = stretches_.call_of(first, last);
    const std::vector<Candidate> shares = mapped(candidates_, [&](const Candidate& candidate) {
      Candidate share{stretches_.share_of(first, last, candidate.results), candidate.precision};
      for (const auto& [name, given] : candidate.results) {
        if (call_.find_field(name)->is_shared()) share.results[name] = weight_share(first, last, name, given);
      }
      return share;
    });
    const auto begun = begun_.extract(first == last ? first : -1);
    const GroupVerdicts found = begun ? begun.mapped()(shares) : judge_group(part, 0, shares, threads_);
    const auto is_open = [](const GroupVerdict& verdict) {
      return verdict.status != Status::pass && verdict.status != Status::skipped;
    };
    if (std::ranges::any_of(found, [&](auto& some) { return std::ranges::any_of(some, is_open); }))
      return false;

    for (int64_t index = first; index <= last; ++index) compared_[index].judged = true;
    for (std::size_t c = 0; c < found.size(); ++c) {
      for (std::size_t result = 0; result < found[c].size(); ++result) {
        if (found[c][result].status != Status::pass) continue;
        const std::string& name = part.results()[result].name;
        enter(found[c][result], c, name);
        for (int64_t index = first; index <= last; ++index)
          allow(compared_[index].deviations, {c, name}, found[c][result].score.worst.value);
      }
    }
    return true;
  }

  // A weight's gradient is a sum over all tokens, whose errors add in squares. So these stretches get their
  // own terms, and as much of the kernel's error as their number of tokens accounts for.
  Tensor weight_share(int64_t first, int64_t last, const std::string& name, const Tensor& given) const {
    std::vector<double> error = given.values(), share(error.size());
    for (int64_t index = 0; index < stretches_.count(); ++index) {
      const std::vector<double> terms = compared_[index].of_weights.at(name).values();
      std::ranges::transform(error, terms, error.begin(), std::minus());
      if (first <= index && index <= last) std::ranges::transform(share, terms, share.begin(), std::plus());
    }
    const double part = std::sqrt(static_cast<double>(stretches_.tokens_of(first, last).length()) /
                                  static_cast<double>(call_.size("B") * call_.size("T")));
    for (std::size_t i = 0; i < share.size(); ++i) share[i] += part * error[i];
    return {given.dtype(), given.shape(), share};
  }

  // A deviation that scored this ratio would have failed at 1 / ratio times its size.
  void allow(const Deviations& passed, const Deviations::key_type& key, double ratio) {
    const auto deviation = passed.find(key);
    if (deviation == passed.end() || ratio == 0) return;
    for (std::size_t i = 0; i < deviation->second.size(); ++i) {
      if (std::isfinite(deviation->second[i]))
        allowed_[key][i] = std::max(allowed_[key][i], deviation->second[i] / ratio);
    }
  }

  void enter(const GroupVerdict& part, std::size_t candidate, const std::string& name) {
    const Field& field = *find_in(call_.results(), name, &Field::name);
    GroupVerdict& whole = verdicts_[candidate][&field - call_.results().data()];
    if (whole.status != Status::pass) {
      whole = {.status = Status::pass, .precision_met = part.precision_met};
      whole.score.rows.resize(Rows(call_, field).count());
      whole.score.channels.resize(field.heads());
    }
    if (part.score.worst.value > whole.score.worst.value) whole.score.worst = part.score.worst;
    whole.precision_met = std::max(whole.precision_met, part.precision_met);
    whole.error_energy += part.error_energy;
    whole.signal_energy += part.signal_energy;
    whole.score.live_rows += part.score.live_rows;
    whole.score.blind_rows += part.score.blind_rows;
  }

  const Call& whole_;
  int64_t h_;
  int threads_;
  Call call_;
  Stretches stretches_;
  std::vector<Compared> compared_ = std::vector<Compared>(stretches_.count());
  std::vector<Candidate> candidates_;
  std::map<int64_t, FinishJudging> begun_;  // by stretch
  Deviations allowed_;
  GroupVerdicts verdicts_;
};

}  // namespace

bool gains_by_sample(const Call& call) {
  const std::vector<OutputSpec>& outputs = call.op().outputs;
  const auto is_state = [](const OutputSpec& output) { return !output.resumes.empty(); };
  const auto follows_from_states = [](const Field& field) {
    return field.output == nullptr || field.holds_states() || (field.per_token() && field.output->causal);
  };
  double elements = 0;
  for (const std::vector<Field>* fields : {&call.arguments(), &call.results()}) {
    for (const Field& field : *fields) {
      if (field.kind == Field::Kind::input || field.kind == Field::Kind::output)
        elements += static_cast<double>(element_count(field.shape));
    }
  }
  return elements >= kManyElements && std::ranges::any_of(outputs, is_state) &&
         std::ranges::all_of(call.results(), follows_from_states) && !call.serving() && !call.pooled() &&
         !contains(call.sequences(), 0, &Sequence::length);
}

std::vector<std::vector<TensorVerdict>> judge_by_sample(const Call& call, const Candidates& candidates) {
  // OpenMP does not nest, so each group that is in hand gets a team of its own.
  const int64_t teams = std::min<int64_t>(call.groups(), omp_get_max_threads());
  std::vector<GroupVerdicts> found(call.groups());
  std::atomic<int64_t> next = 0;
  const auto take_groups = [&, threads = static_cast<int>(omp_get_max_threads() / teams)] {
    omp_set_num_threads(threads);
    for (int64_t h = next++; h < call.groups(); h = next++) {
      found[h] = Sample(call, h, threads).judge(candidates);
      if (candidates.get().empty()) return;
    }
  };
  std::vector<std::future<void>> running(teams);
  for (std::future<void>& team : running) team = std::async(std::launch::async, take_groups);
  for (std::future<void>& team : running) team.get();
  if (candidates.get().empty()) return {};

  std::vector<std::vector<TensorVerdict>> verdicts = judge_the_rest(call, candidates.get(), std::move(found));
  for (std::vector<TensorVerdict>& of_candidate : verdicts) {
    for (TensorVerdict& verdict : of_candidate) {
      if (verdict.status != Status::fail) verdict.map = {};  // most of its cells were never scored
    }
  }
  return verdicts;
}

}  // namespace fla_verify
