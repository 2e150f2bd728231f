// Finds the calls in the files and folders that a command is given.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "verify/formats/files/binding.h"
#include "verify/formats/files/dump.h"

namespace fla_verify {

struct FoundCall {
  std::vector<std::filesystem::path> paths;  // given again, these find this call alone
  Dump dump;

  std::string name() const;  // the paths, joined by " + "
};

struct Collection {
  std::vector<FoundCall> calls;
  std::vector<std::string> passed_over;  // files that may hold results, but are part of no call
};

// A folder in which two entries each hold a call's inputs is a collection; any other is one dump, spread
// over its files. A later path that holds results completes the earlier call of the same name, or the only
// one. Throws InputError.
Collection find_calls(const std::vector<std::filesystem::path>& paths, const BindSettings& settings,
                      const PickleReader& unpickle);

}  // namespace fla_verify
