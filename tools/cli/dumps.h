// What the commands that read dumps share: the flags that say how, and the way to pickles.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/cli/command.h"
#include "verify/formats/files/collection.h"

namespace fla_verify::cli {

// --op, --set, --map, --precision, --convention and --forward-only.
class DumpFlags {
 public:
  void declare(Flags& flags);

  // These throw InputError.
  BindSettings settings() const;
  Collection find(const std::vector<std::string>& paths) const;
  FoundCall find_one(const std::vector<std::string>& paths) const;

  // The command that reads this call again in the same way, quoted for a shell.
  std::string replay(const std::string& command, const FoundCall& call,
                     const std::vector<std::string>& more = {}) const;

 private:
  std::string op_, precision_, convention_;
  std::vector<std::string> set_, map_;
  bool forward_only_ = false;
};

// Binds a call and checks it, with its name on any InputError. Its inputs must lie in the domain.
CaseFile read_call(const FoundCall& call, const BindSettings& settings);

// The paths of these calls and every file that they were read from, for Output::check.
std::vector<std::filesystem::path> paths_of(const std::vector<FoundCall>& calls);

}  // namespace fla_verify::cli
