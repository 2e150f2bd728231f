#include "verify/formats/files/shared_arguments.h"

#include <algorithm>

#include "verify/formats/files/names.h"

namespace fla_verify {

std::vector<SharedArgument> shared_arguments(const Operator& op) {
  std::vector<SharedArgument> shared;
  for (const OptionSpec& option : op.options) {
    for (const std::string& alias : option.aliases) {
      const std::vector<const OptionSpec*> options = option_meaning(op, alias);
      if (options.size() > 1 && std::ranges::count(shared, options, &SharedArgument::options) == 0)
        shared.push_back({alias, options});
    }
  }
  return shared;
}

}  // namespace fla_verify
