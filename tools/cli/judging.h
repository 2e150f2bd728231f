// The arguments that `check` and `fuzz` share, and what they do around a run: progress and Ctrl-C.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fuzz/run.h"
#include "tools/cli/command.h"
#include "tools/cli/kernel_flags.h"
#include "tools/cli/output.h"

namespace fla_verify::cli {

class Judging {
 public:
  void declare(Flags& flags);

  // Checks the arguments, fills in the plan, and from then on turns Ctrl-C into an early report.
  Opener prepare(RunPlan& plan) const;

  // The arguments that make another process judge in the same way: all but the output files.
  std::vector<std::string> arguments() const;

  int finish(Report report) const;

  // Finishes the report that `run` makes from the plan or, if an interruption does not end it soon, one of
  // the cases so far.
  int finish_watched(const std::string& command, RunPlan& plan, const std::function<Report()>& run) const;

 private:
  std::vector<std::string> replay_flags() const;

  std::vector<std::string> operators_, fixed_, limits_;
  std::string known_, laws_, sanitizer_tool_, convention_, model_;
  bool forward_only_ = false, laws_only_ = false, extreme_ = false, no_shrink_ = false, sanitize_ = false;
  bool fail_fast_ = false;
  std::optional<int64_t> jobs_;
  KernelFlags kernel_;
  Output output_;
};

}  // namespace fla_verify::cli
