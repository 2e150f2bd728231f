// The tape's matrix product. Its matrices are small and many are triangular. Eigen's general product copies
// both factors and multiplies the zeros, so this one is built from Eigen's packets.
//
// b is copied a panel of columns at a time, and the sums of a few rows of that panel stay in registers.
#include <algorithm>
#include <array>

#include "reference/core/dense.h"

// A packet is a template argument, as it is within Eigen, which silences this warning too.
#pragma GCC diagnostic ignored "-Wignored-attributes"

namespace fla_verify {
namespace {

namespace simd = Eigen::internal;

constexpr int kTileRows = 6;
constexpr Index kPanelDepth = 256;

// Element (i, j) lies at data[i * down + j * across].
template <class Real>
struct Strided {
  Strided(Dense<Real> x, bool transpose)
      : data(x.data), down(transpose ? 1 : x.stride), across(transpose ? x.stride : 1) {}

  const Real* at(Index i, Index j) const { return data + i * down + j * across; }

  const Real* data;
  Index down, across;
};

// Rows [first, last) of some columns of b, with zeros to their right.
template <class Real>
class Panel {
 public:
  using Packet = typename simd::packet_traits<Real>::type;
  static constexpr int kLanes = simd::packet_traits<Real>::size, kWidth = 2 * kLanes;

  Panel(Strided<Real> b, Index first, Index last, Index column, Index width) : first_(first), width_(width) {
    for (Index j = 0; j < width; j += kLanes) {
      const Index lanes = std::min<Index>(kLanes, width - j);
      Index k = first;
      for (; lanes == kLanes && b.across == 1 && k < last; ++k)
        simd::pstore(row(k) + j, simd::ploadu<Packet>(b.at(k, column + j)));
      for (; lanes == kLanes && k + kLanes <= last; k += kLanes) {
        simd::PacketBlock<Packet, kLanes> square;
#pragma GCC unroll 16
        for (int l = 0; l < kLanes; ++l) square.packet[l] = simd::ploadu<Packet>(b.at(k, column + j + l));
        simd::ptranspose(square);
#pragma GCC unroll 16
        for (int l = 0; l < kLanes; ++l) simd::pstore(row(k + l) + j, square.packet[l]);
      }
      for (Index rest = k; rest < last; ++rest) simd::pstore(row(rest) + j, simd::pset1<Packet>(0));
      for (Index l = 0; l < lanes; ++l) {
        for (Index rest = k; rest < last; ++rest) row(rest)[j + l] = *b.at(rest, column + j + l);
      }
    }
  }

  // out_rj += the sum of a_(i + r)k b_kj over k in [first, last), for the at most kRows rows of out.
  template <int kRows = kTileRows>
  void add_to(Dense<Real> out, Strided<Real> a, Index i, Index first, Index last) {
    if constexpr (kRows > 1) {
      if (out.rows < kRows) return add_to<kRows - 1>(out, a, i, first, last);
    }
    width_ > kLanes ? add_tile<kRows, 2>(out, a, i, first, last) : add_tile<kRows, 1>(out, a, i, first, last);
  }

 private:
  Real* row(Index k) { return &values_[(k - first_) * kWidth]; }

  template <int kRows, int kPackets>
  void add_tile(Dense<Real> out, Strided<Real> a, Index i, Index first, Index last) {
    constexpr int kSums = kRows * kPackets;
    Packet sums[kSums];
#pragma GCC unroll 16
    for (int s = 0; s < kSums; ++s) sums[s] = simd::pset1<Packet>(0);
    const Real *left = a.at(i, first), *right = row(first);
    for (Index k = first; k < last; ++k, left += a.across, right += kWidth) {
#pragma GCC unroll 16
      for (int s = 0; s < kSums; ++s) {
        sums[s] = simd::pmadd(simd::pset1<Packet>(left[s / kPackets * a.down]),
                              simd::pload<Packet>(right + s % kPackets * kLanes), sums[s]);
      }
    }
    const Index rest = width_ % kLanes;
#pragma GCC unroll 16
    for (int s = 0; s < kSums; ++s) {
      Real* to = out.row(s / kPackets) + s % kPackets * kLanes;
      if (rest == 0 || s % kPackets + 1 < kPackets) {
        simd::pstoreu(to, simd::padd(simd::ploadu<Packet>(to), sums[s]));
        continue;
      }
      Real lanes[kLanes];
      simd::pstoreu(lanes, sums[s]);
#pragma GCC unroll 16
      for (int l = 0; l < kLanes - 1; ++l) {
        if (l < rest) to[l] += lanes[l];
      }
    }
  }

  alignas(64) std::array<Real, kPanelDepth * kWidth> values_;
  Index first_, width_;
};

// The part of [first, last) in which rows [begin, end) of a triangular matrix are not zero.
void narrow(bool lower, Index begin, Index end, Index& first, Index& last) {
  if (lower) {
    last = std::min(last, end);
  } else {
    first = std::max(first, begin);
  }
}

}  // namespace

template <class Real>
void add_product(Dense<Real> out, Dense<Real> a, bool transpose_a, Dense<Real> b, bool transpose_b) {
  if (out.rows == 1 && transpose_b) {
    out.matrix().row(0).noalias() += a.matrix().row(0) * b.matrix().transpose();
    return;
  }
  const Index depth = transpose_a ? a.rows : a.columns;
  for (Index start = 0; start < depth; start += kPanelDepth) {
    for (Index j = 0; j < out.columns; j += Panel<Real>::kWidth) {
      const Index width = std::min<Index>(Panel<Real>::kWidth, out.columns - j);
      Index top = start, bottom = std::min(start + kPanelDepth, depth);
      if (b.lower) narrow(transpose_b, j, j + width, top, bottom);
      Panel<Real> panel({b, transpose_b}, top, bottom, j, width);
      for (Index i = out.lower ? j : 0; i < out.rows; i += kTileRows) {
        const Index height = std::min<Index>(kTileRows, out.rows - i);
        Index first = top, last = bottom;
        if (a.lower) narrow(!transpose_a, i, i + height, first, last);
        if (first < last) panel.add_to(out.block(i, j, height, width), {a, transpose_a}, i, first, last);
      }
    }
  }
}

template void add_product(Dense<float>, Dense<float>, bool, Dense<float>, bool);
template void add_product(Dense<double>, Dense<double>, bool, Dense<double>, bool);

}  // namespace fla_verify
