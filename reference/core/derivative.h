// Derivatives of the oracle's forward that owe nothing to its backward.
#pragma once

#include "reference/core/call.h"

namespace fla_verify {

// The derivative of every output, as fp64, when the inputs move along `direction`: tensors with the names
// and shapes of some of the call's floating inputs. It is taken by a complex step,
//
//   Im f(x + i h direction) / h,
//
// which subtracts nothing and so is exact to rounding. The backward is right if, for every direction,
//
//   sum over outputs of <cotangent, derivative>  =  sum over inputs of <gradient, direction>.
Tensors directional_derivative(const Call& call, const Tensors& direction);

}  // namespace fla_verify
