// Arguments of other people's kernels that each stand for several of an operator's options.
#pragma once

#include <string>
#include <vector>

#include "reference/core/operator.h"

namespace fla_verify {

struct SharedArgument {
  std::string name;  // the first alias that these options share: "use_qk_l2norm_in_kernel"
  std::vector<const OptionSpec*> options;
};

std::vector<SharedArgument> shared_arguments(const Operator& op);

}  // namespace fla_verify
