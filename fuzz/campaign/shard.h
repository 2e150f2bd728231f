#pragma once

#include <cstdint>
#include <string>

namespace fla_verify {

// One of the parts that a run's cases are dealt out to.
struct Shard {
  int64_t index = 0, count = 1;
};

// "I/N". Throws InputError.
Shard parse_shard(const std::string& text);

}  // namespace fla_verify
