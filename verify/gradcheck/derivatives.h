// Checks a backward against derivatives of a forward. A backward is right if, for every direction d,
//
//   sum over outputs of <cotangent, derivative along d>  =  <gradient, d>
//
// and a few random directions suffice: a wrong element goes unseen only if the direction misses it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "reference/core/call.h"

namespace fla_verify {

// How a forward's outputs move when one input does.
struct Probe {
  Tensor direction;
  Tensors derivatives;
};

struct Probes {
  Tensors outputs;
  std::map<std::string, std::vector<Probe>> by_input;  // the floating ones
  double limit = 0;                                    // the largest mismatch that the method itself explains
};

// The oracle's derivatives: exact ones if its evaluator has them, and else by differences, under the call's
// cotangents. An input that those cannot measure is left out.
Probes probe_oracle(const Call& call);

// Central differences of any forward, on a call with fp64 inputs. Nothing if `forward` gives nothing, or if
// two step sizes disagree, as they do when it rounds to a narrower type inside. An input that moves no
// output is left out.
using Forward = std::function<std::optional<Tensors>(const Call&)>;
std::optional<Probes> probe_by_differences(const Call& call, const Forward& forward);

// The worst difference between the two sides, relative to the size of their terms, under the cotangents of
// `call`. Not a number if a term is not finite.
double mismatch(const Call& call, const Probes& probes, const std::string& input, const Tensor& gradient);

}  // namespace fla_verify
