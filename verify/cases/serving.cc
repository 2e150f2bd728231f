// Stored case lines depend on every pattern in this file.
#include "verify/cases/serving.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "reference/core/serving.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/random.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int64_t kIdleSlots = 3;  // in a state pool

// An operator of someone else's may use the same name for something else.
bool has(const Case& c, std::string_view feature) {
  const InputSpec* input = c.op().find_input(feature);
  const OptionSpec* option = c.op().find_option(feature);
  return ((input != nullptr && input->serving) || (option != nullptr && option->serving)) && c.holds(feature);
}

// An engine's table has room for its most drafts, which a step need not use.
int64_t table_width(const Case& c) {
  if (!has(c, kAcceptedTokens)) return 1;
  const int64_t spare = c.packed() || c.text("pool") == "padded" ? 1 : 0;
  return std::max<int64_t>(longest_length(c) + spare, 1);
}

// The pool's shuffled slots are dealt out in this order: the starts, or the rows of the table; then one for
// each final state; then one for each token.
class Indices {
 public:
  explicit Indices(const Case& c)
      : case_(c),
        key_(c.seed()),
        lengths_(c.lengths()),
        sequences_(std::ssize(lengths_)),
        width_(table_width(c)),
        padded_(c.text("pool") == "padded"),
        shares_starts_(has(c, kFinalStateIndices) ||
                       (has(c, kDisableStateUpdate) && !has(c, kAcceptedTokens))),
        order_(state_count(c)) {
    std::iota(order_.begin(), order_.end(), 0);
    for (int64_t n = 1; n < std::ssize(order_); ++n)
      std::swap(order_[n], order_[key_.at("slots").at(n).below(n + 1)]);
    if (!c.is_default("pool_slots")) std::iter_swap(order_.begin(), std::ranges::max_element(order_));
  }

  Tensor build(const InputSpec& input) const {
    const DType dtype = case_.dtype_of(input);
    const std::string& name = input.name;
    if (input.role == Role::slots && has(case_, kAcceptedTokens)) return table(dtype);
    if (input.role == Role::slots) return per_sequence(dtype, &Indices::start_slot);
    if (name == kHasInitialState) return per_sequence(dtype, &Indices::continues);
    if (name == kFinalStateIndices) return per_sequence(dtype, &Indices::final_slot);
    if (name == kAcceptedTokens) return per_sequence(dtype, &Indices::accepted);
    if (name == kCheckpointOffsets) return per_sequence(dtype, &Indices::checkpoint_offset);
    return per_token(dtype, name == kParentTokens ? &Indices::parent : &Indices::token_slot);
  }

 private:
  bool is_padding(int64_t n) const { return padded_ && n % 3 == 1; }
  bool is_blank(int64_t token) const { return padded_ && token % 4 == 2; }

  // Of three sequences, the last may start where the first does, and the middle one stores in place.
  int64_t start_slot(int64_t n) const {
    return is_padding(n) ? -1 : order_[shares_starts_ && n % 3 == 2 ? n - 2 : n];
  }
  int64_t final_slot(int64_t n) const {
    if (n % 3 == 1) return start_slot(n);
    return padded_ && n % 6 == 3 ? -1 : order_[sequences_ + n];
  }

  int64_t token_slot(int64_t n, int64_t token, int64_t position) const {
    const int64_t first = has(case_, kFinalStateIndices) ? 2 * sequences_ : sequences_;
    return is_padding(n) || is_blank(token) ? -1 : order_[first + position];
  }

  int64_t continues(int64_t n) const { return static_cast<int64_t>((n + case_.seed()) % 2); }

  int64_t accepted(int64_t n) const {
    if (case_.text("accepted") == "none" && (n % 2 == 1 || sequences_ == 1)) return 0;
    return width_ - static_cast<int64_t>((n + case_.seed()) % width_);
  }

  // Every third token branches off for certain.
  int64_t parent(int64_t n, int64_t token, int64_t /*position*/) const {
    if (token == 0 || token % 3 == 1) return token - 1;
    return key_.at(kParentTokens).at(n).at(token).below(token % 3 == 2 ? token - 1 : token);
  }

  // Strictly inside its sequence, as engines have it.
  int64_t checkpoint_offset(int64_t n) const {
    const int64_t step = std::stoll(case_.text("checkpoint_align")), steps = (lengths_[n] - 1) / step;
    return steps <= 0 || n % 4 == 3 ? 0 : step * (1 + key_.at(kCheckpointOffsets).at(n).below(steps));
  }

  Tensor table(DType dtype) const {
    Tensor tensor(dtype, {sequences_, width_});
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const int64_t n = i / width_, column = i % width_;
      const bool unused = is_padding(n) || (is_blank(column) && column != accepted(n) - 1);
      tensor.set(i, unused ? -1 : static_cast<double>(order_[i]));
    }
    return tensor;
  }

  Tensor per_sequence(DType dtype, int64_t (Indices::*value)(int64_t) const) const {
    Tensor tensor(dtype, {sequences_});
    for (int64_t n = 0; n < sequences_; ++n) tensor.set(n, static_cast<double>((this->*value)(n)));
    return tensor;
  }

  Tensor per_token(DType dtype, int64_t (Indices::*value)(int64_t, int64_t, int64_t) const) const {
    const Shape shape{case_.size("B"), case_.size("T")};
    std::vector<double> values;
    for (int64_t n = 0; n < sequences_; ++n) {
      for (int64_t t = 0; t < lengths_[n]; ++t)
        values.push_back(static_cast<double>((this->*value)(n, t, std::ssize(values))));
    }
    values.resize(element_count(shape), -1);
    return {dtype, shape, values};
  }

  const Case& case_;
  RandomKey key_;
  std::vector<int64_t> lengths_;
  int64_t sequences_, width_;
  bool padded_, shares_starts_;
  std::vector<int64_t> order_;
};

}  // namespace

std::vector<std::string> serving_features(const Case& c) {
  return filtered(serving_features(c.op()), [&](const std::string& name) { return c.holds(name); });
}

bool is_serving(const Case& c) {
  const auto is_set = [&](const OptionSpec& o) {
    return o.serving && o.name != kStateDtype && c.holds(o.name);
  };
  const auto is_given = [&](const InputSpec& input) { return input.serving && c.lists("with", input.name); };
  return std::ranges::any_of(c.op().options, is_set) || std::ranges::any_of(c.op().inputs, is_given);
}

bool keeps_token_states(const Case& c) {
  return has(c, kOutputTokenStates) || has(c, kTokenStateIndices) ||
         (has(c, kAcceptedTokens) && !has(c, kDisableStateUpdate));
}

std::optional<DType> state_dtype_of(const Case& c) {
  return has(c, kStateDtype) ? parse_dtype(c.text(kStateDtype)) : std::nullopt;
}

Case with_serving_only(Case c, const std::vector<std::string>& kept) {
  for (const std::string& name : serving_features(c)) {
    if (!contains(kept, name))
      c.op().find_input(name) != nullptr ? c.set_present(name, false) : c.set(name, "");
  }
  if (find_key(c.op(), "accepted") != nullptr && !has(c, kAcceptedTokens)) c.set("accepted", "");
  if (find_key(c.op(), "checkpoint_align") != nullptr && !has(c, kCheckpointOffsets))
    c.set("checkpoint_align", "");
  return without_unmet(c);
}

int64_t state_count(const Case& c) {
  const InputSpec* slots = c.op().find_input(Role::slots);
  const int64_t sequences = c.packed() ? std::ssize(c.lengths()) : c.size("B");
  if (slots == nullptr || !c.present(slots->name)) return sequences;
  int64_t used = sequences * table_width(c);
  if (has(c, kFinalStateIndices)) used += sequences;
  if (has(c, kTokenStateIndices)) used += c.size("B") * c.size("T");
  return std::max(used + kIdleSlots, c.size("pool_slots"));
}

int64_t checkpoint_count(const Case& c) {
  std::optional<int64_t> interval;
  if (c.holds(kCheckpointInterval)) interval = c.size(kCheckpointInterval);
  int64_t count = 0;
  for (const int64_t length : c.lengths()) count += checkpoint_count(length, interval);
  return count;
}

Tensor build_indices(const Case& c, const InputSpec& input) { return Indices(c).build(input); }

// The first two sequences keep finite junk, from which a failure's cause can be found.
Tensors with_stale_nans(const Call& call) {
  if (!call.serving() || !call.holds(kHasInitialState)) return {};
  const OutputSpec& state = resumed_state(call.op());
  const Field* output = call.find_field(state.name);
  if (output == nullptr) return {};
  Tensor slots = call.tensor(state.resumes).clone();
  const std::vector<double> nans(slots.size() / call.size("N"), std::numeric_limits<double>::quiet_NaN());
  for (const StateStore& store : state_stores(call, *output)) {
    const Sequence& sequence = call.sequences()[store.sequence];
    if (store.sequence >= 2 && sequence.fresh && store.position == sequence.state)
      slots.write(store.position * std::ssize(nans), nans);
  }
  return {{state.resumes, slots}};
}

}  // namespace fla_verify
