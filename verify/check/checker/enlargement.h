// Judges a case with `distinct` on its originals. The worker makes the copies, and hands back those that
// differ most from their originals, which the oracle judges too.
#pragma once

#include <vector>

#include "verify/cases/case.h"
#include "verify/execute/implementation.h"
#include "verify/findings/report.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

// How a case reaches the kernel.
struct Delivery {
  Case built;  // the case itself, where its copies cannot be left to the worker
  Enlargement enlargement;
};

Delivery delivery_of(const Case& c, const ImplementationInfo& info, const Convention& convention);

// `of_copies` are the verdicts on run.furthest. Each takes its original's place in the report if it is worse.
void enter_copies(const Call& originals, const Enlargement& enlargement, const Run& run,
                  std::vector<TensorVerdict> of_copies, CaseReport& report);

}  // namespace fla_verify
