#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "reference/tensor/dtype.h"

namespace fla_verify {

// round_to() for a format narrower than fp64, in a form that a loop can vectorise. Adding 1.5 * 2^52 steps
// pushes everything below one step out of a double's mantissa.
inline double nearest_in(const Format& format, double value) {
  constexpr uint64_t kExponent = uint64_t{0x7ff} << 52;
  const double size = std::abs(value);
  const double capped = size < format.largest ? size : format.largest;
  const double normal = capped > format.smallest_normal ? capped : format.smallest_normal;
  const double shift =
      std::bit_cast<double>(std::bit_cast<uint64_t>(normal) & kExponent) * (format.unit_roundoff * 0x1.8p53);
  const double rounded = (size + shift) - shift;
  return std::copysign(rounded > format.largest ? std::numeric_limits<double>::infinity() : rounded, value);
}

}  // namespace fla_verify
