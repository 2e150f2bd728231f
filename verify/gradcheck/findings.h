// The gradient report's table: the worst figures for each kernel, cotangent and input.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reference/core/operator.h"
#include "verify/findings/report.h"

namespace fla_verify {

class GradientFindings {
 public:
  struct Row {
    std::string variant, driven, input;
    std::optional<double> oracle, own;  // mismatches with derivatives
    std::optional<double> ratio;        // against the oracle
    Status status = Status::skipped;
    double blind_share = 1;  // of the sharpest pass

    void add_oracle(double mismatch);
    void add_own(double mismatch);
    void add_verdict(const CaseReport& report, const std::string& gradient);
  };

  Row& row(const std::string& variant, const std::string& driven, const std::string& input);
  Table table(const Operator& op) const;

 private:
  std::vector<Row> rows_;
};

}  // namespace fla_verify
