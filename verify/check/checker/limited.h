#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "verify/cases/limits.h"
#include "verify/execute/implementation.h"

namespace fla_verify {

// One operator's kernels behind their limits. A call outside them is refused without reaching the kernel,
// which may well crash on it.
class Limited : public Implementation {
 public:
  // Each variant has the `common` limits, as far as the operator has their keys, and those that it declares.
  // Every call gets `autotune`. Throws InputError.
  Limited(Implementation& kernel, const Operator& op, const std::vector<std::string>& common,
          std::string autotune = "");

  const Limits& limits(const std::string& variant) const { return limits_.at(variant); }
  std::optional<Run> refusal(const std::string& variant, const Traits& traits) const;

  const ImplementationInfo& info() override { return kernel_.info(); }
  Timing time_last_run() override { return kernel_.time_last_run(); }
  void restart() override { kernel_.restart(); }
  Run run(const Call& call, const RunSettings& settings) override;

 private:
  Implementation& kernel_;
  std::map<std::string, Limits> limits_;
  std::string autotune_;
};

}  // namespace fla_verify
