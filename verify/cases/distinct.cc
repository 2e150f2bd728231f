#include "verify/cases/distinct.h"

#include <algorithm>

#include "verify/cases/edits.h"

namespace fla_verify {
namespace {

using Axes = std::vector<std::string>;

// Of the inputs, other than the offsets, and the outputs.
std::vector<Axes> axes_of_tensors(const Case& c) {
  std::vector<Axes> all;
  for (const InputSpec& input : c.op().inputs) {
    if (input.role != Role::offsets && c.present(input.name)) all.push_back(c.axes_of(input));
  }
  for (const OutputSpec& output : c.op().outputs) {
    if (c.holds(output.when)) all.push_back(output.axes);
  }
  return all;
}

bool has_independent_heads(const Operator& op) {
  const auto lacks_heads = [](const auto& spec) { return std::ranges::none_of(spec.axes, is_head_axis); };
  const auto is_shared = [&](const InputSpec& input) { return lacks_heads(input) && !input.is_index(); };
  return std::ranges::none_of(op.inputs, is_shared) && std::ranges::none_of(op.outputs, lacks_heads);
}

bool has_independent_batch(const Case& c) {
  const auto is_given_index = [&](const InputSpec& in) { return in.is_index() && c.present(in.name); };
  const auto is_own = [](const Axes& axes) { return !axes.empty() && (axes[0] == "B" || axes[0] == "N"); };
  return std::ranges::none_of(c.op().inputs, is_given_index) &&
         std::ranges::all_of(axes_of_tensors(c), is_own);
}

}  // namespace

int64_t original_of(int64_t index, int64_t distinct) {
  int64_t digits = 0;
  for (; distinct > 1 && index > 0; index /= distinct) digits += index % distinct;
  return digits % distinct;
}

int64_t distinct_of(const Case& c) { return c.gives(kDistinct) ? c.size(kDistinct) : kLargestCount; }

double elements_of(const Case& c) {
  double elements = 0;
  for (const Axes& axes : axes_of_tensors(c)) {
    double product = static_cast<double>(c.size("copies"));
    for (const std::string& axis : axes) product *= static_cast<double>(std::max<int64_t>(c.size(axis), 1));
    elements += product;
  }
  return elements;
}

int64_t tokens_times_heads(const Case& c) { return c.size("B") * c.size("T") * c.size(c.op().wide_heads); }

Case originals_of(const Case& c) {
  const int64_t distinct = distinct_of(c);
  Case originals = c;
  if (c.size("H") > distinct && has_independent_heads(c.op())) set_heads(originals, distinct, group_size(c));
  if (c.size("B") > distinct && has_independent_batch(c)) originals.set("B", distinct);
  return originals;
}

Case with_copies(const Case& c) {
  constexpr int64_t kMostForTwo = 1 << 21;  // tokens times heads: 8 GiB of host memory at head size 128
  if (c.gives(kDistinct) || c.size("copies") > 1) return c;
  Case copied = Case(c).set(kDistinct, 2);
  if (tokens_times_heads(originals_of(copied)) > kMostForTwo) copied.set(kDistinct, 1);
  return originals_of(copied) == copied ? c : copied;
}

}  // namespace fla_verify
