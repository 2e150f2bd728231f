// Random numbers that are the same on every platform: a hash of coordinates, shaped by + - * / alone.
// Stored case lines depend on every bit of this file.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

namespace fla_verify {

// A point in a tree of random values: RandomKey(seed).at("q").at(token).at(channel).normal().
class RandomKey {
 public:
  explicit RandomKey(uint64_t seed) : bits_(mix(seed)) {}

  RandomKey at(uint64_t coordinate) const { return RandomKey(bits_ ^ coordinate * 0xd1342543de82ef95); }
  RandomKey at(std::string_view label) const {
    RandomKey key = *this;
    for (const unsigned char c : label) key = key.at(uint64_t{c} + 1);
    return key;
  }

  uint64_t bits() const { return bits_; }
  int64_t below(int64_t bound) const { return static_cast<int64_t>((bits_ >> 1) % bound); }
  double uniform() const { return (static_cast<double>(bits_ >> 12) + 0.5) * 0x1p-52; }  // in (0, 1)
  double uniform(double low, double high) const { return low + (high - low) * uniform(); }

  // Mean 0 and variance 1: the sum of four uniforms, so bell-shaped and within 3.47.
  double normal() const {
    const uint64_t sum = (bits_ & 0xffff) + (bits_ >> 16 & 0xffff) + (bits_ >> 32 & 0xffff) + (bits_ >> 48);
    return (static_cast<double>(static_cast<int64_t>(sum)) - 131070) * (1.7320508075688772 / 65536);
  }

 private:
  // The SplitMix64 step (Steele, Lea and Flood, 2014).
  static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t bits_;
};

// libm differs between platforms in the last bit; these do not. They are good to about seven digits.
namespace portable {

// (1 + y + ... + y^5 / 120)^256 with y = x / 256, for |x| up to about 20.
inline double exp(double x) {
  const double y = x / 256;
  double power = 1 + y * (1 + y * (0.5 + y * (1.0 / 6 + y * (1.0 / 24 + y * (1.0 / 120)))));
  for (int i = 0; i < 8; ++i) power *= power;
  return power;
}

// 2 atanh(z), with z = (x - 1) / (x + 1) at most 1/3 in size.
inline double log_series(double z) {
  const double w = z * z;
  return 2 * z *
         (1 + w * (1.0 / 3 + w * (0.2 + w * (1.0 / 7 + w * (1.0 / 9 + w * (1.0 / 11 + w * (1.0 / 13)))))));
}

inline double log(double x) {
  int exponent = 0;
  const double mantissa = std::frexp(x, &exponent);
  return log_series((mantissa - 1) / (mantissa + 1)) + exponent * 0.6931471805599453;
}

inline double softplus(double x) {
  const double small = exp(-std::abs(x));
  return (x > 0 ? x : 0) + log_series(small / (2 + small));
}

inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

inline double log_uniform(RandomKey key, double low, double high) {
  return exp(key.uniform(log(low), log(high)));
}

}  // namespace portable
}  // namespace fla_verify
