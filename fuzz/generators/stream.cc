#include "fuzz/generators/stream.h"

#include <rapidcheck/Random.h>

#include <algorithm>
#include <tuple>

#include "fuzz/generators/generate.h"
#include "fuzz/generators/serving.h"
#include "verify/cases/distinct.h"
#include "verify/cases/edits.h"
#include "verify/check/checker/checker.h"
#include "verify/judge/laws/laws.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// Coverage steering starts afresh after this many batches, so that a shard need not replay the whole stream.
constexpr int64_t kEpochBatches = 21;
constexpr int64_t kEpochCases = kEpochBatches * kFreshCases;
constexpr int kDraws = 2, kFirstDraws = 24;

// How long the draws look for an obligation, which the limits may rule out. A batch has one serving call.
constexpr int64_t kCoreBatches = 2, kServingBatches = 12;

// One in 14 fresh cases is one in 19 of all, and 10 in 14 that span chunks are 53% of all.
Stratum stratum_of(int64_t fresh, bool large) {
  constexpr int64_t kCycle = 14, kCopiesPlace = 3 * kCycle + 1;
  if (fresh % kEpochCases == kCopiesPlace) return Stratum::many_copies;
  if (large && fresh % (3 * kCycle) == kCycle + 7) {
    constexpr Stratum kLarge[] = {Stratum::very_long, Stratum::many_heads, Stratum::many_sequences};
    return kLarge[fresh / (3 * kCycle) % 3];
  }
  const int64_t place = fresh % kCycle;
  if (place == 5) return Stratum::long_sequence;
  if (place == 12) return Stratum::largest_size;
  return place % 3 == 1 && place < 12 ? Stratum::one_chunk : Stratum::few_chunks;
}

Case draw(const rc::Gen<Case>& cases, RandomKey key) { return cases(rc::Random(key.bits())).value(); }

bool is_turn_of_serving(int64_t fresh) { return fresh % kFreshCases == 2; }

// One fresh case in six is a serving call, or all where the limits ask for that.
Case served(const Case& c, int64_t fresh, const Space& space, const std::vector<Limits>& variants,
            RandomKey key) {
  const Limits& limits = variants[key.at("variant").below(std::ssize(variants))];
  if (!is_turn_of_serving(fresh) && !contains(limits.all(), std::string("with=") + kServing, &Limit::text))
    return c;
  const std::vector<std::string> features = explored_features(c.op(), space, limits);
  if (features.empty() || c.size("copies") > 1) return c;
  const Case changed = draw(serving_cases_of(c, features), key.at(kServing));
  return changed.valid() ? changed : c;
}

}  // namespace

CaseStream::CaseStream(const Operator& op, Space space, uint64_t seed, std::vector<Limits> variants,
                       bool large)
    : op_(&op),
      space_(std::move(space)),
      variants_(std::move(variants)),
      key_(RandomKey(seed).at(op.name)),
      large_(large) {
  if (variants_.empty()) variants_.emplace_back();
}

Case CaseStream::fitted(const Case& c, RandomKey key) const {
  constexpr double kMostElements = 1 << 24;  // which a large case may pass where pins or limits widen it
  Case pinned = inside(c, space_);
  if (std::ranges::none_of(variants_, [&](const Limits& limits) { return limits.admit(pinned); }))
    pinned = inside(c, space_, variants_[key.at("variant").below(std::ssize(variants_))]);
  std::vector<int64_t> lengths = c.lengths();
  if (!large_ || lengths.size() <= 8 || elements_of(pinned) <= kMostElements) return pinned;
  lengths.resize(lengths.size() / 2);
  Case fewer = c;
  set_sequences(fewer, lengths);
  return fitted(fewer, key);
}

Case CaseStream::values_for_series(int64_t index) const {
  return draw(cases_of(*op_, space_, Stratum::few_chunks), key_.at("series").at(index));
}

Case CaseStream::next_fresh_case(int64_t fresh) {
  const auto sought =
      filtered(awaited_, [&](const Obligation* o) { return !o->serving || is_turn_of_serving(fresh); });
  const auto merit = [&](const Case& c) {
    const Traits traits = sought.empty() ? Traits() : traits_of(c, true);
    const auto met = filtered(sought, [&](const Obligation* o) { return o->is_met_by(traits); });
    return std::tuple(std::ranges::count(met, false, &Obligation::serving), met.size(),
                      covered_->new_pairs(c));
  };
  const rc::Gen<Case> cases = cases_of(*op_, space_, stratum_of(fresh, large_));
  std::vector<Case> draws;
  for (int i = 0; i < (sought.empty() ? kDraws : kFirstDraws); ++i) {
    const RandomKey key = key_.at("fresh").at(fresh).at(i);
    draws.push_back(fitted(served(draw(cases, key), fresh, space_, variants_, key), key));
  }
  Case best = std::ranges::max(draws, {}, merit);
  covered_->add(best);
  std::erase_if(awaited_, [traits = traits_of(best, true), fresh](const Obligation* o) {
    return fresh >= (o->serving ? kServingBatches : kCoreBatches) * kFreshCases || o->is_met_by(traits);
  });
  return best;
}

std::vector<Case> CaseStream::fresh_cases(int64_t batch) {
  if (batch / kEpochBatches != epoch_) {
    epoch_ = batch / kEpochBatches;
    epoch_cases_.clear();
    covered_.emplace(*op_, space_.extreme);
    awaited_.clear();
    for (const Obligation& obligation : obligations(*op_, space_.extreme)) {
      if (epoch_ > 0 || obligation.what.empty()) continue;
      const auto is_explored = [&](const Limits& limits) {
        return example_inside(obligation, space_, limits).has_value();
      };
      if (obligation.serving ? std::ranges::any_of(variants_, is_explored)
                             : obligation.rank != Obligation::Rank::further)
        awaited_.push_back(&obligation);
    }
  }
  const int64_t first = batch % kEpochBatches * kFreshCases;
  while (std::ssize(epoch_cases_) < first + kFreshCases)
    epoch_cases_.push_back(next_fresh_case(epoch_ * kEpochCases + std::ssize(epoch_cases_)));
  return {epoch_cases_.begin() + first, epoch_cases_.begin() + first + kFreshCases};
}

Case CaseStream::steered_case(const Case& closest, int64_t index) const {
  const RandomKey key = key_.at("steered").at(index);
  return fitted(draw(neighbours_of(Case(closest).set("copies", ""), space_), key), key);
}

std::vector<std::string> CaseStream::laws_for(int64_t index) const {
  const std::vector<std::string> names = law_names();
  return {names.front(), names[1 + key_.at("law").at(index).below(std::ssize(laws()))]};
}

}  // namespace fla_verify
