#include "fuzz/campaign/shard.h"

#include <fmt/format.h>

#include <charconv>

#include "reference/tensor/error.h"

namespace fla_verify {

Shard parse_shard(const std::string& text) {
  Shard shard;
  const char* end = text.data() + text.size();
  const auto first = std::from_chars(text.data(), end, shard.index);
  if (first.ec == std::errc() && first.ptr != end && *first.ptr == '/') {
    const auto second = std::from_chars(first.ptr + 1, end, shard.count);
    if (second.ec == std::errc() && second.ptr == end && shard.index >= 0 && shard.index < shard.count)
      return shard;
  }
  throw InputError(fmt::format("--shard is '{}'.", text), "it takes I/N, with I counted from 0 and below N.",
                   "write the four shards of a run as 0/4, 1/4, 2/4 and 3/4.");
}

}  // namespace fla_verify
