// Value regimes: named ways to fill a tensor, chosen by its role and free to combine with any shape.
// What a released regime generates never changes; a different generator gets a new name.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reference/core/operator.h"
#include "verify/cases/random.h"

namespace fla_verify {

// One row of a tensor, with random keys at each level at which a regime may hold something fixed.
struct Row {
  RandomKey head;    // the same for all tokens and sequences
  RandomKey stream;  // the same for all tokens of this sequence and head
  RandomKey own;
  int64_t token = 0;   // from the start of its sequence; for a state, the row
  int64_t length = 0;  // of its sequence
};

struct Regime {
  std::string name;
  std::string summary;
  int weight;  // how often fuzzing picks it
  double (*value)(const Row& row, int64_t channel);
  bool extreme = false;  // other people's kernels meet it only on request
};

// A case key whose values are regimes.
struct RegimeKey {
  std::string name;
  std::string summary;
  std::vector<Role> roles;      // it applies to operators that have, or derive from, one of these
  std::vector<Regime> regimes;  // the default first

  const Regime& find(std::string_view regime) const;
};

double saturation(const Row& row);  // under gate=saturated: 1 or -1 for the tokens that are, else 0

const std::vector<RegimeKey>& regime_keys();
const RegimeKey& regime_key(std::string_view name);

}  // namespace fla_verify
