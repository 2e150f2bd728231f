#include "verify/check/suite/extent.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "verify/cases/keys.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr size_t kListedSizes = 3;

// The small cases stay below these.
constexpr int64_t kManySequences = 9, kManyTokensTimesHeads = 8192;

// "= 128", "= 64 and 128", "from 7 to 256"
std::string describe_sizes(const std::set<int64_t>& sizes) {
  if (sizes.size() > kListedSizes) return fmt::format("from {} to {}", *sizes.begin(), *sizes.rbegin());
  return "= " + join_words(mapped(sizes, with_commas));
}

}  // namespace

void Extent::add(const Operator& op, const Traits& traits, bool sampled) {
  ++cases_;
  sampled_ += sampled;
  const auto number = [&](const std::string& key) { return std::ranges::max(traits.numbers.at(key)); };
  types_.insert(traits.choices.at("dtype"));
  features_.insert(traits.features.begin(), traits.features.end());
  if (op.has_axis("T")) lengths_.insert(number("T"));
  if (op.has_axis("H")) heads_.insert(number(op.wide_heads));
  grouped_ |= number("group") > 1;
  std::set<int64_t> own;
  for (const AxisSpec& axis : size_axes(op)) {
    own.insert(number(axis.name));
    sizes_[axis.name].insert(number(axis.name));
  }
  sizes_equal_ &= own.size() == 1;
  sequences_ = std::max(sequences_, number("N"));

  const std::vector<int64_t>& lengths = traits.numbers.at("T");
  const int64_t tokens = std::reduce(lengths.begin(), lengths.end()), rows = tokens * number(op.wide_heads);
  const int64_t size = own.empty() ? 1 : *own.rbegin();
  if (rows < kManyTokensTimesHeads || rows * size <= most_work_) return;
  most_work_ = rows * size;
  largest_ = fmt::format("{} in {}", counted(tokens, "token"), counted(number("N"), "sequence"));
  if (op.has_axis("H"))
    largest_ += fmt::format(", with {} of size {}", counted(number(op.wide_heads), "head"), size);
}

std::string Extent::text() const {
  if (types_.empty()) return "";
  std::vector<std::string> parts{join_words({types_.begin(), types_.end()})};
  if (sizes_equal_ && sizes_.size() == 2 && sizes_.begin()->second == sizes_.rbegin()->second) {
    parts.push_back(fmt::format("{} = {} {}", sizes_.begin()->first, sizes_.rbegin()->first,
                                describe_sizes(sizes_.begin()->second)));
  } else {
    for (const auto& [axis, sizes] : sizes_) parts.push_back(axis + " " + describe_sizes(sizes));
  }
  if (!lengths_.empty())
    parts.push_back((lengths_.size() == 1 ? "T = " : "T up to ") + with_commas(*lengths_.rbegin()));
  if (!heads_.empty())
    parts.push_back((heads_.size() == 1 ? "" : "up to ") + counted(*heads_.rbegin(), "head") +
                    (grouped_ ? ", with grouping" : ""));
  if (sequences_ >= kManySequences) parts.push_back("up to " + counted(sequences_, "sequence"));
  if (!largest_.empty() && lengths_.size() > 1) parts.push_back("at the largest, " + largest_);
  if (features_.contains(offsets_input().name)) parts.emplace_back("packed sequences");
  parts.emplace_back(features_.contains(kGradients) ? "gradients" : "forward only");
  if (sampled_ > 0) {
    parts.push_back(sampled_ == cases_ ? "by a sample of the heads or tokens"
                                       : "some large cases by a sample of the heads or tokens");
  }
  return joined(parts, "; ");
}

}  // namespace fla_verify
