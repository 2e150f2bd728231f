// memcpy and memcmp, shared among a few threads where that pays. One core reaches a fraction of the memory's
// bandwidth, and of the rate at which fresh pages can be faulted in.
#pragma once

#include <cstddef>
#include <span>

namespace fla_verify {

void copy_bytes(std::span<const std::byte> from, std::byte* to);
bool same_bytes(std::span<const std::byte> a, std::span<const std::byte> b);

}  // namespace fla_verify
