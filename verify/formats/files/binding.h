// Reads a dump as a case: finds its operator, and gives its tensors and values their meanings. Every guess
// goes into the notes. Where two readings fit, an InputError names the flag that decides.
#pragma once

#include <string>
#include <vector>

#include "verify/formats/files/case_file.h"
#include "verify/formats/files/stored.h"

namespace fla_verify {

struct BindSettings {
  // --set, --op and --precision: an option, "op", "precision", "head_first" or "state_v_first".
  Metadata set;
  // --map: the operator's name for a tensor, and the dump's. An empty one means that there is none. The key
  // "*" keeps only what lies under a prefix.
  Metadata map;
  bool forward_only = false;  // leaves out cotangents and gradients
  bool results = true;        // else leaves out outputs and gradients
};

// A dump under a case file's names and axes, not yet checked: see assemble_case.
struct Bound {
  const Operator* op = nullptr;
  TensorFile contents;
  Metadata origins;  // the dump's name for each tensor
  std::vector<std::string> notes;
};

// These throw InputError.
Bound bind_dump(const Dump& dump, const BindSettings& settings);
CaseFile assemble_case(const Bound& bound);

// The operator that the settings or the dump name, or null.
const Operator* named_operator(const Dump& dump, const BindSettings& settings);

// Of the operators whose required inputs the dump has, those that explain the most of its tensors.
std::vector<const Operator*> likely_operators(const Dump& dump);

}  // namespace fla_verify
