// What a set of cases has covered: features such as "gate=steep" or "T=one chunk", and pairs of them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "verify/cases/case.h"
#include "verify/findings/report.h"

namespace fla_verify {

class CoverageMap {
 public:
  CoverageMap(const Operator& op, bool extreme);

  int64_t new_pairs(const Case& c) const;
  void add(const Case& c);
  Coverage summary() const;

 private:
  // One way to tell cases apart.
  struct Dimension {
    std::string name;
    std::vector<std::string> values;
    std::function<std::string(const Case&)> value_of;
  };

  static std::vector<Dimension> dimensions_of(const Operator& op, bool extreme);
  std::vector<size_t> features_of(const Case& c) const;

  std::vector<Dimension> dimensions_;
  std::vector<int64_t> counts_;  // by feature
  std::vector<bool> pairs_;      // [feature, feature]
};

// Fills in the report's coverage from its conclusive cases.
void measure_coverage(Report& report, bool extreme);

}  // namespace fla_verify
