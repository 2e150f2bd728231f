// Laws: other ways to the same results. A kernel that keeps them needs no oracle to show it, so they also
// run at full model size.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "reference/core/call.h"
#include "verify/cases/layout.h"
#include "verify/cases/random.h"

namespace fla_verify {

// A call that has run, and the means to run related ones.
struct Trial {
  const Call& call;
  const Tensors& results;
  RandomKey key;  // for the law's own choices, such as where to cut

  // Both leave the law, by an exception, if the kernel declines the call or does not survive it.
  std::function<Tensors(const Call&)> run;
  std::function<Tensors(const Call&, Layout)> run_in_layout;

  // For a dense call that the kernel need not take: its results, or none. Nothing is held against it.
  std::function<Tensors(const Call&)> attempt;
};

struct Law {
  std::string name;
  std::string condition;  // completes "the result changes when ..."

  // The trial's results, with those that the law speaks of obtained its way; none if it does not apply.
  std::optional<Tensors> (*restate)(const Trial& trial);

  bool regroups = false;  // it changes only which sequences share a call, so it also tests batch invariance
  bool costly = false;    // its results always differ enough to call the oracle, and reach no other code
};

const std::vector<Law>& laws();

}  // namespace fla_verify
