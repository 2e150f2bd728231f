// The keys of an operator's case lines, all drawn from its description.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reference/core/operator.h"
#include "reference/tensor/error.h"

namespace fla_verify {

struct CaseKey {
  enum class Kind {
    count,    // B, T, the head counts and `copies`
    size,     // K, V
    lengths,  // of packed sequences
    type,
    option,
    regime,
    choice,   // the layout, and how a pool is addressed
    tensors,  // with, without, per_channel: lists of names
    seed,
  };

  std::string name;
  Kind kind;
  std::string summary;
  std::string default_text;          // empty if it has none, or if it follows from other keys
  std::vector<std::string> choices;  // empty for numbers; for an option, the values that fuzzing tries
  bool serving = false;              // only serving cases vary it

  bool is_shape() const { return kind == Kind::count || kind == Kind::size || kind == Kind::lengths; }
};

// In the order in which a line prints them.
const std::vector<CaseKey>& case_keys(const Operator& op);
const CaseKey* find_key(const Operator& op, std::string_view name);
InputError unknown_key(const Operator& op, std::string_view name);  // for a name that is no key of it

// A key that an operator lacks if it lacks an axis, or packing. Code may set it all the same, to no effect,
// and as a size it is then 1.
bool is_shape_key(std::string_view name);

// The sizes that are keys of their own, and not an option's value.
std::vector<AxisSpec> size_axes(const Operator& op);

// An input or a cotangent that a case may have or lack. Packing has the key `lengths` instead.
struct OptionalTensor {
  std::string name;
  bool usual = false;
  const InputSpec* input = nullptr;
  const OutputSpec* output = nullptr;  // of a cotangent

  bool serving() const { return input != nullptr && input->serving; }
};

std::vector<OptionalTensor> optional_tensors(const Operator& op);

}  // namespace fla_verify
