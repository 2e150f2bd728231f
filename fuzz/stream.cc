#include "fuzz/stream.h"

#include <algorithm>

#include "verify/check/checker.h"

namespace fla_verify {
namespace {

// Coverage steering starts afresh after this many batches, so that a shard need not replay the whole stream.
constexpr int64_t kEpochBatches = 21;
constexpr int64_t kEpochCases = kEpochBatches * kFreshCases;
constexpr int kDraws = 2;

// One in 14 fresh cases is one in 19 of all, and 10 in 14 that span chunks are 53% of all.
Stratum stratum_of(int64_t fresh) {
  constexpr int64_t kCycle = 14, kCopiesPlace = 3 * kCycle + 1;
  if (fresh % kEpochCases == kCopiesPlace) return Stratum::many_copies;
  const int64_t place = fresh % kCycle;
  if (place == 5) return Stratum::long_sequence;
  if (place == 12) return Stratum::largest_size;
  return place % 3 == 1 && place < 12 ? Stratum::one_chunk : Stratum::few_chunks;
}

}  // namespace

CaseStream::CaseStream(const Operator& op, Space space, uint64_t seed)
    : op_(&op), space_(std::move(space)), key_(RandomKey(seed).at(op.name)) {}

std::vector<Case> CaseStream::fresh_cases(int64_t batch) {
  if (batch / kEpochBatches != epoch_) {
    epoch_ = batch / kEpochBatches;
    epoch_cases_.clear();
    covered_.emplace(*op_, space_.extreme);
  }
  const int64_t first = batch % kEpochBatches * kFreshCases;
  while (std::ssize(epoch_cases_) < first + kFreshCases) {
    const int64_t fresh = epoch_ * kEpochCases + std::ssize(epoch_cases_);
    std::vector<Case> draws;
    draws.reserve(kDraws);
    for (int i = 0; i < kDraws; ++i) {
      draws.push_back(draw_case(*op_, space_, stratum_of(fresh), key_.at("fresh").at(fresh).at(i).bits()));
    }
    epoch_cases_.push_back(
        std::ranges::max(draws, {}, [&](const Case& c) { return covered_->new_pairs(c); }));
    covered_->add(epoch_cases_.back());
  }
  return {epoch_cases_.begin() + first, epoch_cases_.begin() + first + kFreshCases};
}

Case CaseStream::steered_case(const Case& closest, int64_t index) const {
  return draw_neighbour(Case(closest).set("copies", ""), space_, key_.at("steered").at(index).bits());
}

std::vector<std::string> CaseStream::laws_for(int64_t index) const {
  const std::vector<std::string> names = law_names();
  return {names.front(), names[1 + key_.at("law").at(index).below(std::ssize(names) - 1)]};
}

}  // namespace fla_verify
