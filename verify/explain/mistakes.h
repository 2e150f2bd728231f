// Mistakes that kernels are known to make, each as the call that a kernel with that mistake really answers.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "reference/core/call.h"

namespace fla_verify {

struct Mistake {
  std::string description;  // completes "it matches with ..."
  Call call;
  std::function<Tensors(Tensors)> undo;  // if set, brings the kernel's results into that call's form
};

// Those that could change this call's results.
std::vector<Mistake> known_mistakes(const Call& call);

}  // namespace fla_verify
