#include "fuzz/campaign/shard.h"

#include <fmt/format.h>

#include "reference/tensor/error.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {

Shard parse_shard(const std::string& text) {
  const auto numbers = mapped(split(text, '/'), parse_number<int64_t>);
  if (numbers.size() == 2 && numbers[0] >= 0 && numbers[0] < numbers[1]) return {*numbers[0], *numbers[1]};
  throw InputError(fmt::format("--shard is '{}'.", text), "it takes I/N, with I counted from 0 and below N.",
                   "write the four shards of a run as 0/4, 1/4, 2/4 and 3/4.");
}

}  // namespace fla_verify
