#include "verify/judge/tolerance/rule.h"

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>

namespace fla_verify::tolerance {
namespace {

constexpr double kSigmas = 7;     // the limit of one error
constexpr double kBorrowCap = 3;  // a sigma borrows from others up to this multiple of itself
constexpr double kNegligible = 0x1p-100;
constexpr double kSlopeFloor = 1e-3;   // tf32 operands are truncated, which is a bias
constexpr int64_t kBorrowWindow = 64;  // a token borrows half the largest sigma this near
constexpr int64_t kEdgeWindow = 4;     // the tokens on each side that an edge's runs speak for
constexpr double kRmsLimit = 1.5;
constexpr double kRmsSpread = 4, kRmsScatter = 9;
constexpr double kSlopeLimit = 8, kFamilySlopeLimit = 6;
constexpr double kDrowned = 0.25;
constexpr double kStandsClear = 2;

// One rounding error in a running sum stays in its channel for many rows, so a channel's RMS has longer tails
// than a row's.
constexpr double kRmsSigmas = 8;

// A channel this far below its sigma is an exact 0 with float64's residue. The oracle and the noise model
// leave different residues, so it has no direction to measure an error along.
constexpr double kNoSignal = 1e-6;

double half_smallest_step(const Format& format) { return format.unit_roundoff * format.smallest_normal; }

// The errors that no noisy run need show.
struct Floors {
  Floors(const Evidence& evidence, Precision precision, DType stored) {
    // Equal terms added to a large state round the same way each time, so this grows with their number.
    const double sums = format_of(std::min(precision, Precision::fp32)).unit_roundoff;
    const double roundings = accumulation(evidence.longest) + static_cast<double>(evidence.longest) / 2;

    // A type coarser than the precision has been forgiven its one rounding. A gradient may have had more:
    // autograd adds up its shares in that type.
    const Format storage = format_of(precision_of(stored));
    const bool forgiven = precision_of(stored) > precision && !evidence.views.is_gradient();
    of_own = std::max(forgiven ? 0 : storage.unit_roundoff, sums * roundings);

    // A scalar such as (q.k) (do.v) has only second-order noise where both factors are exactly 0. A kernel
    // that forms it through the state keeps a first-order error, as large as its neighbours have.
    of_others = 2 * sums;

    const Format operands = format_of(evidence.fp16_range ? Precision::fp16 : precision);
    absolute = std::max({half_smallest_step(storage), half_smallest_step(operands), kNegligible});
    slope = precision >= Precision::tf32 ? kSlopeFloor : std::min(kSlopeFloor, of_own);
  }

  // The variance that a row or channel of this power gets, among others of that mean power.
  double variance(double power, double mean_power) const {
    return squared(of_own / 2) * power + squared(of_others) * mean_power + squared(absolute);
  }

  double of_own;     // a roundoff, relative to the RMS of the row or channel
  double of_others;  // a sigma, relative to the RMS of those around it
  double absolute, slope;
};

void keep_worse(Ratio& worst, const Ratio& other) {
  if (other.value > worst.value) worst = other;
}

// Errors peak at chunk edges, and the kernel's edges are unknown.
void borrow_from_neighbours(std::span<double> variance) {
  const std::vector<double> own(variance.begin(), variance.end());
  const auto count = static_cast<int64_t>(own.size());
  std::deque<int64_t> peaks;  // of the window, in falling order of variance
  for (int64_t row = 0, next = 0; row < count; ++row) {
    for (; next < count && next <= row + kBorrowWindow; ++next) {
      while (!peaks.empty() && own[peaks.back()] <= own[next]) peaks.pop_back();
      peaks.push_back(next);
    }
    if (peaks.front() < row - kBorrowWindow) peaks.pop_front();
    variance[row] = std::clamp(own[peaks.front()] / 4, own[row], squared(kBorrowCap) * own[row]);
  }
}

void raise_at_edge(std::span<double> variance, const Rows& rows, const Edge& edge, Moments Errors::* view) {
  const std::vector<double>& at_edge = (edge.variance.*view).square;
  for (const Segment& segment : rows.segments()) {
    const int64_t middle = segment.begin + edge.token, end = std::min(middle + kEdgeWindow + 1, segment.end);
    for (int64_t row = std::max(middle - kEdgeWindow, segment.begin); row < end; ++row)
      variance[row] = std::max(variance[row], at_edge[row]);
  }
}

std::vector<double> row_variance(const Evidence& evidence, const Floors& floors, Moments Errors::* view,
                                 const std::vector<double>& power) {
  const Rows& rows = evidence.views.rows();
  std::vector<double> variance = measured_variance(evidence.runs, view);
  for (const Segment& segment : rows.segments()) {
    const int64_t count = segment.end - segment.begin;
    if (rows.per_token()) borrow_from_neighbours(std::span(variance).subspan(segment.begin, count));
    const double mean_power =
        std::accumulate(power.begin() + segment.begin, power.begin() + segment.end, 0.0) / count;
    for (int64_t row = segment.begin; row < segment.end; ++row)
      variance[row] += floors.variance(power[row], rows.width() == 1 ? mean_power : 0);
  }
  for (const Edge* edge : evidence.edges) raise_at_edge(variance, rows, *edge, view);
  return variance;
}

struct Sample {
  void add(const Sample& more) {
    count += more.count;
    sum += more.sum;
    squares += more.squares;
  }

  double mean_square() const { return squares / count; }
  double variance() const { return count > 1 ? std::max(0.0, squares - sum * sum / count) / (count - 1) : 0; }

  double count = 0, sum = 0, squares = 0;
};

// The two tests that look at a whole segment, and so see errors too small to show in any one row.
class SegmentTests {
 public:
  SegmentTests(const Evidence& evidence, const Segment& segment, std::span<const double> variance)
      : runs_(evidence.runs),
        segment_(segment),
        variance_(variance),
        power_(weighted_mean(evidence.views.signal().power)) {}

  // Where one rounding error moves a whole segment, as when a key repeats, nothing averages out. The runs of
  // a family then scatter by 0.6 of their size, and the limit grows to that of a row.
  Ratio rms_test(const Moments& error) const {
    Sample all;
    double scatter = 0;
    for (const Sample& family : by_family(&SegmentTests::rms)) {
      all.add(family);
      scatter += family.variance() / kFamilies;
    }
    const double relative_scatter = scatter > 0 ? std::sqrt(scatter / all.mean_square()) : 0;
    const double spread = std::max(kRmsSpread * std::sqrt(all.variance()), kRmsScatter * relative_scatter);
    return {ratio_of(rms(error), kRmsLimit + spread), "rms"};
  }

  Ratio slope_test(const Moments& error, double floor) const {
    Sample all;
    double worst = 0;
    for (const Sample& family : by_family(&SegmentTests::slope)) {
      all.add(family);
      worst = std::max(worst, family.mean_square());
    }
    const double spread =
        std::max(kSlopeLimit * std::sqrt(all.mean_square()), kFamilySlopeLimit * std::sqrt(worst));
    return {ratio_of(std::abs(slope(error)), floor + spread), "slope"};
  }

 private:
  using Statistic = double (SegmentTests::*)(const Moments&) const;

  std::array<Sample, kFamilies> by_family(Statistic statistic) const {
    std::array<Sample, kFamilies> families;
    for (std::size_t run = 0; run < runs_.size(); ++run) {
      const double value = (this->*statistic)(runs_[run].rows);
      families[run % kFamilies].add({1, value, value * value});
    }
    return families;
  }

  double rms(const Moments& error) const { return std::sqrt(weighted_mean(error.square)); }

  // A signal below one sigma has no slope to speak of, and dividing by it would only magnify underflow.
  double slope(const Moments& error) const { return power_ > 1 ? weighted_mean(error.product) / power_ : 0; }

  double weighted_mean(const std::vector<double>& values) const {
    double sum = 0;
    for (int64_t row = segment_.begin; row < segment_.end; ++row) sum += values[row] / variance_[row];
    return sum / static_cast<double>(segment_.end - segment_.begin);
  }

  std::span<const Errors> runs_;
  Segment segment_;
  std::span<const double> variance_;
  double power_;
};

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

// One for each head.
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
      ratios[c] = ratio_of(std::sqrt(error.channels.square[i]), kRmsSigmas * std::sqrt(whole + floor));
      if (power[i] < squared(kNoSignal) * whole) continue;
      ratios[c] = std::max(
          ratios[c], ratio_of(std::sqrt(square_along(error, i)), kSigmas * std::sqrt(along + floor) + bias));
    }
    scores[head] = locate(ratios);
  }
  return scores;
}

// A wrong row makes channels fail too. So channels speak for a head only if its sequences pass without them,
// or if the fault is confined to some.
void add_channels(const Rows& rows, std::vector<ChannelScore> channels, Score& score) {
  std::vector<bool> fails(rows.heads());
  for (std::size_t i = 0; i < rows.segments().size(); ++i) {
    if (score.segments[i].value > 1) fails[rows.segments()[i].head] = true;
  }
  for (std::size_t i = 0; i < rows.segments().size(); ++i) {
    const int64_t head = rows.segments()[i].head;
    const Ratio ratio{channels[head].ratio, "channel"};
    if (!fails[head]) keep_worse(score.segments[i], ratio);
    if (!fails[head] || channels[head].confined) keep_worse(score.worst, ratio);
  }
  for (int64_t head = 0; head < rows.heads(); ++head) {
    if (channels[head].ratio <= 1 || (fails[head] && !channels[head].confined)) channels[head] = {};
  }
  score.channels = std::move(channels);
}

}  // namespace

Score score(const Evidence& evidence, const Errors& error, Precision precision, DType stored) {
  const Views& views = evidence.views;
  const Floors floors(evidence, precision, stored);
  const std::vector<double>&power = views.signal().power, &balanced_power = views.balanced_power();
  const std::vector<double> variance = row_variance(evidence, floors, &Errors::rows, power);
  std::vector<double> balanced_variance;
  if (!balanced_power.empty())
    balanced_variance = row_variance(evidence, floors, &Errors::balanced, balanced_power);

  // The ratio of a row whose errors have these mean squares.
  const auto row_ratio = [&](int64_t row, const std::vector<double>& plain,
                             const std::vector<double>& balanced) {
    const double ratio = ratio_of(std::sqrt(plain[row]), kSigmas * std::sqrt(variance[row]));
    if (balanced.empty()) return ratio;
    return std::max(ratio, ratio_of(std::sqrt(balanced[row]), kSigmas * std::sqrt(balanced_variance[row])));
  };

  Score result{.rows = std::vector<float>(views.rows().count())};
  double error_energy = 0;
  for (const Segment& segment : views.rows().segments()) {
    Ratio worst;
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      const double ratio = row_ratio(row, error.rows.square, error.balanced.square);
      keep_worse(worst, {ratio, "row"});
      result.rows[row] = static_cast<float>(std::isinf(ratio) ? ratio : std::min(ratio, 1e38));
      error_energy += error.rows.square[row];
      result.noise_energy += variance[row];
      result.live_rows += power[row] > 0;
      result.blind_rows += power[row] > 0 && row_ratio(row, power, balanced_power) <= 1;
      result.noise_finite &= std::isfinite(variance[row]);
    }

    // A failing row says more than a statistic that it dominates.
    if (worst.value <= 2) {
      const SegmentTests tests(evidence, segment, variance);
      keep_worse(worst, tests.rms_test(error.rows));
      keep_worse(worst, tests.slope_test(error.rows, floors.slope));
    }
    result.segments.push_back(worst);
    keep_worse(result.worst, worst);
  }
  add_channels(views.rows(), score_channels(evidence, floors, error), result);
  result.overall = result.noise_energy > 0 ? std::sqrt(error_energy / result.noise_energy) : 0;
  return result;
}

bool drowned(const Evidence& evidence) {
  const Rows& rows = evidence.views.rows();
  std::vector<double> noise(rows.heads()), signal(noise.size());
  const std::vector<double> variance = measured_variance(evidence.runs, &Errors::rows);
  for (const Segment& segment : rows.segments()) {
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      noise[segment.head] += variance[row];
      signal[segment.head] += evidence.views.signal().power[row] + squared(kNegligible);
    }
  }
  for (std::size_t head = 0; head < noise.size(); ++head) {
    if (!(noise[head] <= squared(kDrowned) * signal[head])) return true;
  }
  return false;
}

}  // namespace fla_verify::tolerance
