#include "verify/judge/tolerance/evidence.h"

namespace fla_verify::tolerance {
namespace {

constexpr double kSlopeFloor = 1e-3;  // tf32 operands are truncated, which is a bias

double half_smallest_step(const Format& format) { return format.unit_roundoff * format.smallest_normal; }

}  // namespace

Floors::Floors(const Evidence& evidence, Precision precision, DType stored) {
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

double Floors::variance(double power, double mean_power) const {
  return squared(of_own / 2) * power + squared(of_others) * mean_power + squared(absolute);
}

double accumulation(int64_t tokens) { return 4 * std::sqrt(1 + static_cast<double>(tokens) / 16); }

std::vector<double> measured_variance(std::span<const Errors> runs, Moments Errors::* view) {
  return worst_family(runs, (runs.front().*view).square.size(),
                      [view](const Errors& run, std::size_t i) { return (run.*view).square[i]; });
}

}  // namespace fla_verify::tolerance
