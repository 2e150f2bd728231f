#include "verify/plugin/bytes.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace fla_verify {
namespace {

void in_shares(std::size_t bytes, const auto& work) {
  constexpr std::size_t kShare = 1 << 20, kWorthSharing = 4 << 20;
  constexpr int kMostThreads = 4;
  if (bytes == 0) return;
  if (bytes < kWorthSharing) return work(0, bytes);
#pragma omp parallel for schedule(dynamic) num_threads(std::min(omp_get_max_threads(), kMostThreads))
  for (std::size_t first = 0; first < bytes; first += kShare) work(first, std::min(kShare, bytes - first));
}

}  // namespace

void copy_bytes(std::span<const std::byte> from, std::byte* to) {
  in_shares(from.size(),
            [&](std::size_t first, std::size_t count) { std::memcpy(to + first, &from[first], count); });
}

bool same_bytes(std::span<const std::byte> a, std::span<const std::byte> b) {
  if (a.size() != b.size()) return false;
  if (a.data() == b.data()) return true;
  std::atomic<bool> same = true;
  in_shares(a.size(), [&](std::size_t first, std::size_t count) {
    if (same && std::memcmp(&a[first], &b[first], count) != 0) same = false;
  });
  return same;
}

}  // namespace fla_verify
