#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "verify/cases/traits.h"

namespace fla_verify {

// The types, sizes and features of a set of cases.
class Extent {
 public:
  void add(const Operator& op, const Traits& traits, bool sampled = false);

  // "bf16; K = V = 128; T up to 600; up to 6 heads, grouped too; gradients". Empty if there is no case.
  std::string text() const;

 private:
  std::set<std::string> types_, features_;
  std::map<std::string, std::set<int64_t>> sizes_;
  std::set<int64_t> lengths_, heads_;
  int64_t sequences_ = 0, most_work_ = 0, cases_ = 0, sampled_ = 0;
  std::string largest_;  // the case with that much, if it is of real size
  bool sizes_equal_ = true, grouped_ = false;
};

}  // namespace fla_verify
