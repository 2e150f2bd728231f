// The arguments that say which kernel is judged, and how strictly.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/command.h"
#include "verify/execute/implementation.h"

namespace fla_verify::cli {

inline constexpr int64_t kMostJobs = 1024;

// These throw InputError. A duration is "90s", "1.5m", "2h", "500ms", or a number of seconds.
std::chrono::duration<double> parse_duration(const std::string& flag, const std::string& text);
void require_choice(const std::string& flag, const std::string& given,
                    const std::vector<std::string>& choices);

void declare_precision(Flags& flags, std::string& value);

// --names and --declare: what @fla_verify.declare says, for a Python function that cannot be decorated.
class DeclarationFlags {
 public:
  void declare(Flags& flags);

  std::vector<std::string> texts() const;      // for WorkerSettings::declarations
  std::vector<std::string> arguments() const;  // for a command that repeats the run

 private:
  std::vector<std::string> names_, declarations_;
};

// Those, and --impl, --precision and --timeout.
class KernelFlags {
 public:
  void declare(Flags& flags);

  const std::string& implementation() const { return implementation_; }

  // These throw InputError.
  std::optional<Precision> precision() const;
  WorkerSettings worker() const;

  // Those that were given, for a command that repeats the run.
  std::vector<std::string> arguments() const;

 private:
  std::string implementation_, precision_, timeout_;
  DeclarationFlags declarations_;
};

}  // namespace fla_verify::cli
