#pragma once

#include <functional>
#include <string>
#include <vector>

#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {

// A mistake that kernels are known to make, as the call that a kernel with that mistake really answers.
struct Mistake {
  std::string description;  // completes "it matches with ..."
  Call call;
  std::function<Tensors(Tensors)> undo;  // if set, brings the kernel's results into that call's form
};

// Those that could change this call's results.
std::vector<Mistake> known_mistakes(const Call& call);

// Sums over the judged rows of a result y whose exact value is x.
struct Misfit {
  double square, product;  // of (y - x)^2 and of (y - x) x
  double exact, given;     // of x^2 and of y^2
};
Misfit misfit(const Call& call, const std::string& name, const Tensor& result, const Tensor& truth);

// Whether every result that the candidate has passes.
bool passes(const Call& call, const Candidate& candidate);

// Tries a wrong answer against the known mistakes. A mistake is named only if the failing results pass as
// answers to the call with that mistake made on purpose. Empty if none fits, or if nothing fails.
std::string find_cause(const Call& call, const Candidate& candidate,
                       const std::vector<TensorVerdict>& verdicts);

}  // namespace fla_verify
