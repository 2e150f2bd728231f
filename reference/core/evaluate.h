// Computes a call of any operator on the CPU. Each function returns all of Call::results() as fp64, with
// zeros for tokens that belong to no sequence, and gives the same bits on any number of threads.
#pragma once

#include <span>
#include <vector>

#include "reference/core/call.h"
#include "reference/tensor/rounding.h"

namespace fla_verify {

// The definition, in float64.
Tensors evaluate_oracle(const Call& call);

// The noise model: the algorithm that a GPU uses, rounding where such a kernel must. Without rounding it
// equals the definition. Rounding never overflows: `peak`, if given, receives the largest magnitude that was
// rounded, which tells whether a kernel's intermediate values would.
Tensors evaluate_chunked(const Call& call, const Rounding& rounding, double* peak = nullptr);
std::vector<Tensors> evaluate_runs(const Call& call, std::span<const Rounding> runs, double* peak = nullptr);

// The derivative of every output when the inputs move along `direction`: tensors with the names and shapes of
// some of the call's floating inputs. It owes nothing to the oracle's backward, which is right if, for every
// direction,
//
//   sum over outputs of <cotangent, derivative>  =  sum over inputs of <gradient, direction>.
//
// It is empty if the operator's evaluator has no exact way to take it.
Tensors directional_derivative(const Call& call, const Tensors& direction);

// What an operator does for those functions, and so for the judge, `oracle` and `cpu`. It gets whole calls,
// or the groups of one (Call::group), and on several threads at once.
class Evaluator {
 public:
  virtual ~Evaluator() = default;

  virtual Tensors exact(const Call& call) const = 0;

  // One answer for each run, which depends on that run alone. `*peak` arrives as 0.
  virtual std::vector<Tensors> rounded(const Call& call, std::span<const Rounding> runs,
                                       double* peak) const = 0;

  // How many runs the judge asks for together: more than one where a call costs much, whatever its size.
  virtual int runs_at_once() const { return 1; }

  // Of a call without cotangents.
  virtual Tensors derivative(const Call& /*call*/, const Tensors& /*direction*/) const { return {}; }
};

}  // namespace fla_verify
