#include "verify/judge/tolerance/channels.h"

#include <numeric>

namespace fla_verify::tolerance {
namespace {

// One rounding error in a running sum stays in its channel for many rows, so a channel's RMS has longer tails
// than a row's.
constexpr double kRmsSigmas = 8;

constexpr double kStandsClear = 2;

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

ChannelScore locate(const std::vector<double>& ratios) {
  const auto worst = std::ranges::max_element(ratios);
  const auto fails = [](double ratio) { return ratio > 1; };
  const ChannelScore alone{*worst, worst - ratios.begin(), worst - ratios.begin()};
  if (!fails(*worst)) return alone;

  const auto begin = std::ranges::find_if(ratios, fails);
  const auto end = std::find_if(ratios.rbegin(), ratios.rend(), fails).base();
  const double least = *std::min_element(begin, end);
  const auto clear = [least](double ratio) { return kStandsClear * ratio < least; };
  const bool confined = end - begin < std::ssize(ratios) && fails(least) &&
                        std::all_of(ratios.begin(), begin, clear) && std::all_of(end, ratios.end(), clear);
  return confined ? ChannelScore{*worst, begin - ratios.begin(), end - ratios.begin() - 1, true} : alone;
}

}  // namespace

std::vector<ChannelScore> score_channels(const Evidence& evidence, const Floors& floors,
                                         const Errors& error) {
  const std::vector<double>& power = evidence.views.channel_power();
  const int64_t width = evidence.views.rows().width();
  std::vector<ChannelScore> scores(evidence.views.rows().heads());
  if (power.empty()) return scores;

  const auto square_along = [&](const Errors& errors, std::size_t i) {
    return power[i] > 0 ? squared(errors.channels.product[i] / std::sqrt(power[i])) : 0;
  };
  const std::vector<double> variance = measured_variance(evidence.runs, &Errors::channels);
  const std::vector<double> variance_along = worst_family(evidence.runs, power.size(), square_along);

  // Few runs may underrate one channel's noise, so each borrows from the head's median: its variance, and
  // the share of that which lies along x.
  std::vector<double> shares(width), ratios(width);
  for (int64_t head = 0; head < std::ssize(scores); ++head) {
    const int64_t first = head * width;
    for (int64_t c = 0, i = first; c < width; ++c, ++i)
      shares[c] = std::isnormal(variance[i]) ? variance_along[i] / variance[i] : 1;
    const double usual = median({variance.begin() + first, variance.begin() + first + width});
    const double usual_share = median(shares);
    const double mean_power = std::reduce(power.begin() + first, power.begin() + first + width) / width;

    for (int64_t c = 0, i = first; c < width; ++c, ++i) {
      const double whole = std::clamp(usual, variance[i], squared(kBorrowCap) * variance[i]);
      const double along = std::max(variance_along[i], usual_share * whole);
      const double floor = floors.variance(power[i], mean_power);
      const double bias = floors.slope * std::sqrt(power[i]);
      ratios[c] =
          std::max(ratio_of(std::sqrt(error.channels.square[i]), kRmsSigmas * std::sqrt(whole + floor)),
                   ratio_of(std::sqrt(square_along(error, i)), kSigmas * std::sqrt(along + floor) + bias));
    }
    scores[head] = locate(ratios);
  }
  return scores;
}

}  // namespace fla_verify::tolerance
