// Operators that a user defines by a Python function (docs/define.md). The spec travels as JSON, and the
// function stays in a Python process, which evaluates calls for the others:
//
//   Python   the spec                                                      results for each run, and the peak
//   others              tensors, options, runs, whether the peak is wanted
//
// Each answer is preceded by Reply::ready, or replaced by Reply::bad_input and the parts of an InputError.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "reference/core/evaluate.h"

namespace fla_verify {

// Registers an operator, in place of any with its name. `source` is where its function is: FILE.py:NAME or
// MODULE:NAME, or "socket:" and the path at which a running Python listens. Throws InputError.
const Operator& add_defined_operator(const std::string& spec, const std::string& source);

// Starts Python to read the spec. Processes that start later inherit the operator.
const Operator& load_defined_operator(const std::string& source);

// Registers those in $FLA_VERIFY_DEFINED, a JSON list of pairs of a spec and a source.
void inherit_defined_operators();

// `peak` is null unless it is wanted.
using Evaluate = std::function<std::vector<Tensors>(const Tensors&, const Options&,
                                                    const std::vector<Rounding>&, double* peak)>;

// Python's end. It returns when the other has gone. Both functions may throw InputError.
void serve_reference(int socket, const std::function<std::string()>& spec, const Evaluate& evaluate);

// Gives each sum a random error of fp32's size in as much of one of its terms as has cancelled.
void add_error_of_cancelling(uint64_t seed, uint64_t stream, std::span<const double> terms,
                             std::span<double> sums);

}  // namespace fla_verify
