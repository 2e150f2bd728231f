#include "verify/tolerance/rule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <limits>
#include <numeric>

namespace fla_verify::tolerance {
namespace {

constexpr double kRowLimit = 7;        // in sigmas
constexpr int64_t kBorrowWindow = 64;  // a token borrows half the largest sigma this near,
constexpr double kBorrowCap = 3;       // up to this multiple of its own
constexpr double kRmsLimit = 1.5;
constexpr double kRmsSpread = 4, kRmsScatter = 9;
constexpr double kSlopeLimit = 8, kFamilySlopeLimit = 6;
constexpr double kSlopeFloor = 1e-3;  // tf32 operands are truncated, which is a bias
constexpr double kDrowned = 0.25;
constexpr double kNegligible = 0x1p-100;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

double squared(double x) { return x * x; }

// A NaN must never look like a small ratio.
double ratio_of(double error, double limit) {
  const double ratio = error / limit;
  return std::isnan(ratio) ? kInfinity : ratio;
}

void keep_worse(Ratio& worst, const Ratio& other) {
  if (other.value > worst.value) worst = other;
}

// Each row's variance in its worst family.
std::vector<double> measured_variance(std::span<const Moments> runs) {
  const std::size_t count = runs.front().square.size();
  const double repeats = static_cast<double>(runs.size()) / kFamilies;
  std::vector<double> variance(count);
  for (std::size_t family = 0; family < kFamilies; ++family) {
    for (std::size_t row = 0; row < count; ++row) {
      double sum = 0;
      for (std::size_t run = family; run < runs.size(); run += kFamilies) sum += runs[run].square[row];
      variance[row] = std::isnan(sum) ? kInfinity : std::max(variance[row], sum / repeats);
    }
  }
  return variance;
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

// The errors that no noisy run need show.
struct Floors {
  Floors(const Evidence& evidence, Precision precision, const Format& stored) {
    // Equal terms added to a large state round the same way each time, so this grows with their number.
    const double sums = format_of(std::min(precision, Precision::fp32)).unit_roundoff;
    const double roundings = accumulation(evidence.longest) + static_cast<double>(evidence.longest) / 2;
    of_row = std::max(stored.unit_roundoff, sums * roundings);

    // A scalar such as (q.k) (do.v) has only second-order noise where both factors are exactly 0. A kernel
    // that forms it through the state keeps a first-order error, as large as its neighbours have.
    of_segment = evidence.rows.width() == 1 ? 2 * sums : 0;

    const auto half_step = [](const Format& format) { return format.unit_roundoff * format.smallest_normal; };
    absolute = std::max({half_step(stored), half_step(format_of(precision)), kNegligible});
    slope = precision >= Precision::tf32 ? kSlopeFloor : std::min(kSlopeFloor, of_row);
  }

  double of_row, of_segment;  // relative to their RMS
  double absolute, slope;
};

std::vector<double> row_variance(const Evidence& evidence, const Floors& floors) {
  std::vector<double> variance = measured_variance(evidence.runs);
  const std::vector<double>& power = evidence.signal.power;
  for (const Segment& segment : evidence.rows.segments()) {
    const int64_t count = segment.end - segment.begin;
    if (evidence.rows.per_token()) borrow_from_neighbours(std::span(variance).subspan(segment.begin, count));
    const double mean_power =
        std::accumulate(power.begin() + segment.begin, power.begin() + segment.end, 0.0) / count;
    const double common = squared(floors.of_segment) * mean_power + squared(floors.absolute);
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      variance[row] += squared(floors.of_row / 2) * power[row] + common;
    }
  }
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
        power_(weighted_mean(evidence.signal.power)) {}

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
      const double value = (this->*statistic)(runs_[run]);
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

  std::span<const Moments> runs_;
  Segment segment_;
  std::span<const double> variance_;
  double power_;
};

}  // namespace

double accumulation(int64_t tokens) { return 4 * std::sqrt(1 + static_cast<double>(tokens) / 16); }

Score score(const Evidence& evidence, const Moments& error, Precision precision, DType stored) {
  const Floors floors(evidence, precision, format_of(precision_of(stored)));
  const std::vector<double> variance = row_variance(evidence, floors);
  Score result{.rows = std::vector<float>(evidence.rows.count())};

  double error_energy = 0, noise_energy = 0;
  for (const Segment& segment : evidence.rows.segments()) {
    Ratio worst;
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      const double limit = kRowLimit * std::sqrt(variance[row]), size = std::sqrt(evidence.signal.power[row]);
      const double ratio = ratio_of(std::sqrt(error.square[row]), limit);
      keep_worse(worst, {ratio, "row"});
      result.rows[row] = static_cast<float>(std::isinf(ratio) ? ratio : std::min(ratio, 1e38));
      error_energy += error.square[row];
      noise_energy += variance[row];
      result.live_rows += size > 0;
      result.blind_rows += size > 0 && size <= limit;
      result.noise_finite &= std::isfinite(limit);
    }

    // A failing row says more than a statistic that it dominates.
    if (worst.value <= 2) {
      const SegmentTests tests(evidence, segment, variance);
      keep_worse(worst, tests.rms_test(error));
      keep_worse(worst, tests.slope_test(error, floors.slope));
    }
    result.segments.push_back(worst);
    keep_worse(result.worst, worst);
  }
  result.overall = noise_energy > 0 ? std::sqrt(error_energy / noise_energy) : 0;
  return result;
}

bool drowned(const Evidence& evidence) {
  std::vector<double> noise(evidence.rows.heads()), signal(noise.size());
  const std::vector<double> variance = measured_variance(evidence.runs);
  for (const Segment& segment : evidence.rows.segments()) {
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      noise[segment.head] += variance[row];
      signal[segment.head] += evidence.signal.power[row] + squared(kNegligible);
    }
  }
  for (std::size_t head = 0; head < noise.size(); ++head) {
    if (!(noise[head] <= squared(kDrowned) * signal[head])) return true;
  }
  return false;
}

}  // namespace fla_verify::tolerance
