// Which parts of a failing case matter. Every statement rests on a run with that part changed.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "verify/cases/case.h"

namespace fla_verify {

// Something that the failure goes away without.
struct Need {
  std::string aspect;                       // "gate", "T": the same for all values of one kind
  std::string text;                         // "gate=steep", "T > 512"
  std::function<Case(const Case&)> remove;  // returns a case that lacks it unchanged

  // Whether it may only make the error plain to see, as values, types and a few more channels do.
  bool may_only_reveal = false;

  bool is_met_by(const Case& c) const { return remove(c) != c; }
};

struct Needs {
  std::vector<Need> needs;              // the most telling first
  std::vector<std::string> irrelevant;  // keys under whose other values it still fails

  // Those that the case has by default, and passes without. A longer case carries a state of its own, so a
  // fault is not confined to cases that have these.
  std::vector<std::string> states;

  // "K ≠ V, T > 512 and H > 1; dtype, gate and beta do not matter"
  std::string text() const;
};

enum class Probed { fails, passes, unknown };

// With `few_shapes`, it tries no head size but the default.
Needs find_needs(const Case& shrunk, const std::function<Probed(const Case&)>& probe,
                 bool few_shapes = false);

}  // namespace fla_verify
