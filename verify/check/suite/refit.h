// Finds the nearest case that a kernel takes, when it has declined one.
//
// First it finds any case that the kernel takes: the anchor. A declined case then borrows the anchor's keys,
// a group at a time, until it is taken. The group that tipped it is one that the kernel objects to, and only
// those groups are changed, each to the nearest value that works. A probe runs the kernel and judges nothing,
// and one that is declined costs next to nothing. The result depends on no earlier call of refit().
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "verify/cases/space.h"
#include "verify/check/checker/checker.h"
#include "verify/check/checker/limited.h"

namespace fla_verify {

struct Refit {
  Case taken;
  std::vector<Refusal> refusals;  // one for each thing that had to change
};

class Refitter {
 public:
  // For the variant that the settings name. With `errors_decline`, an error counts as a refusal too.
  Refitter(Implementation& implementation, const Operator& op, CheckSettings settings, Space space,
           bool errors_decline = false);

  std::optional<Refit> refit(const Case& declined);

 private:
  struct Answer {
    bool taken = false;
    Run refusal;
  };
  struct Aspect;

  Answer ask(const Case& c, bool gradients);
  bool takes(const Case& c) { return ask(c, gradients_).taken; }
  Refit without_unwanted(const Case& c, bool gradients);
  std::optional<Case> taken_with(const std::string& keys, bool gradients);
  void find_anchor();
  void find_backward(const std::string& keys);  // near the anchor, which has these keys

  // These two fill in and use `changed`, the aspects that the declined case borrows.
  bool find_objections(const Case& declined, std::vector<Aspect>& changed);
  Case borrow_least(const Case& declined, std::vector<Aspect> changed, std::vector<Refusal>& refusals);

  const Operator& op_;
  Limited kernel_;
  CheckSettings settings_;
  Space space_;
  bool errors_decline_;

  bool searched_ = false;
  std::optional<Case> anchor_;
  bool gradients_ = false;  // whether the anchor is taken with its backward, so that every case should be
  std::map<std::pair<std::string, bool>, Answer> answers_;
};

}  // namespace fla_verify
