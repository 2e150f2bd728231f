// Reads a call's slots, counts and parents, and says what is wrong when they do not fit.
#include "reference/core/serving.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "reference/tensor/chunk.h"
#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

int64_t index_at(const Call& call, std::string_view name, int64_t i) {
  return static_cast<int64_t>(call.tensor(name).get(i));
}

int64_t token_position(const Call& call, const Sequence& sequence, int64_t token) {
  return sequence.batch * call.size("T") + sequence.begin + token;
}

// An operator of someone else's may use the same name for something else.
bool has(const Call& call, std::string_view feature) { return call.serving() && call.holds(feature); }

const std::string& slots_name(const Call& call) { return call.op().find_input(Role::slots)->name; }

// Negative indices mark padding, and so does the neutral one where a description has it.
int64_t slot_at(const Call& call, std::string_view name, int64_t i) {
  const double slot = call.tensor(name).get(i);
  if (slot >= static_cast<double>(call.size("N"))) {
    throw InputError(fmt::format("{}[{}] is {}.", name, i, slot),
                     fmt::format("live slots are below the pool's size of {}.", call.size("N")),
                     "give each sequence a slot of its own, and -1 for padding.");
  }
  return slot < 0 || slot == call.op().find_input(name)->neutral ? -1 : static_cast<int64_t>(slot);
}

int64_t table_width(const Call& call) { return call.tensor(slots_name(call)).shape().back(); }

std::optional<int64_t> checkpoint_interval(const Call& call) {
  if (!call.holds(kCheckpointInterval)) return std::nullopt;
  return static_cast<int64_t>(call.number(kCheckpointInterval));
}

void add_pool_stores(const Call& call, int64_t n, std::vector<StateStore>& stores) {
  const Sequence& sequence = call.sequences()[n];
  const auto add = [&](int64_t token, int64_t slot) {
    if (slot >= 0) stores.push_back({n, token, slot});
  };
  if (has(call, kDisableStateUpdate)) return;
  const bool table = has(call, kAcceptedTokens), listed = has(call, kTokenStateIndices);
  for (int64_t t = 0; t < sequence.length() && (table || listed); ++t) {
    add(t, table ? slot_at(call, slots_name(call), n * table_width(call) + t)
                 : slot_at(call, kTokenStateIndices, token_position(call, sequence, t)));
  }
  if (has(call, kFinalStateIndices)) {
    add(sequence.length() - 1, slot_at(call, kFinalStateIndices, n));
  } else if (!table && !listed) {
    add(sequence.length() - 1, sequence.state);
  }
}

void check_shapes(const Call& call) {
  const int64_t sequences = std::ssize(call.sequences());
  for (const Field& field : call.arguments()) {
    if (field.input->role != Role::slots && field.input->role != Role::index) continue;
    if (field.per_token() && field.shape != Shape{call.size("B"), call.size("T")}) {
      throw InputError(fmt::format("{} has shape {}.", field.name, to_string(field.shape)),
                       "it has one entry for each token.",
                       fmt::format("give it the shape [B, T] = [{}, {}].", call.size("B"), call.size("T")));
    }
    if (!field.per_token() && field.shape[0] != sequences) {
      throw InputError(
          fmt::format("{} has {} entries for {} sequences.", field.name, field.shape[0], sequences),
          "it has one entry for each sequence.",
          field.input->role == Role::slots ? "give one index each, and -1 for padding."
                                           : "count padding and empty sequences too.");
    }
  }
  const int64_t columns = has(call, kAcceptedTokens) ? std::max<int64_t>(call.longest(), 1) : 0;
  if (columns > 0 && table_width(call) < columns) {
    throw InputError(fmt::format("{} has {} columns.", slots_name(call), table_width(call)),
                     fmt::format("with {}, it has a slot for each token of a sequence.", kAcceptedTokens),
                     fmt::format("give it at least {}.", columns));
  }
}

// Of a live sequence.
void check_range(const Call& call, const char* name, int64_t i, int64_t least, int64_t most,
                 const std::string& rule) {
  const int64_t value = index_at(call, name, i);
  if (value >= least && value <= most) return;
  throw InputError(fmt::format("{}[{}] is {}.", name, i, value), rule,
                   fmt::format("give a value from {} to {}.", std::max<int64_t>(least, -1), most));
}

int64_t start_slot(const Call& call, int64_t n) {
  if (!has(call, kAcceptedTokens)) return slot_at(call, slots_name(call), n);
  const int64_t width = table_width(call), accepted = index_at(call, kAcceptedTokens, n);
  check_range(call, kAcceptedTokens, n, 0, width, "it counts columns of the table of slots.");
  return slot_at(call, slots_name(call), n * width + std::max<int64_t>(accepted - 1, 0));
}

void check_values(const Call& call, int64_t n) {
  const Sequence& sequence = call.sequences()[n];
  if (has(call, kHasInitialState)) check_range(call, kHasInitialState, n, 0, 1, "it is a flag.");
  if (has(call, kCheckpointOffsets))
    check_range(call, kCheckpointOffsets, n, INT64_MIN, sequence.length(),
                "it counts its sequence's tokens.");
  for (int64_t t = 0; t < sequence.length() && has(call, kParentTokens); ++t) {
    check_range(call, kParentTokens, token_position(call, sequence, t), INT64_MIN, t - 1,
                "a parent is an earlier token, counted from the start of its sequence.");
  }
}

// Sequences run in no particular order, so a slot that one stores to is its own.
void check_pool(const Call& call) {
  std::vector<StateStore> stores;
  for (int64_t n = 0; n < std::ssize(call.sequences()); ++n) {
    if (call.sequences()[n].state >= 0) add_pool_stores(call, n, stores);
  }
  const auto refuse = [](const std::string& problem) {
    return InputError(problem, "a slot that a sequence stores to serves no other sequence or token.",
                      "give each sequence a slot of its own, and -1 for padding.");
  };
  std::map<int64_t, int64_t> writer_of;
  for (const StateStore& store : stores) {
    if (writer_of.try_emplace(store.position, store.sequence).second) continue;
    throw refuse(call.serving()
                     ? fmt::format("slot {} is stored to twice.", store.position)
                     : fmt::format("{}[{}] is {}.", slots_name(call), store.sequence, store.position));
  }
  for (int64_t n = 0; n < std::ssize(call.sequences()); ++n) {
    const auto writer = writer_of.find(call.sequences()[n].state);
    if (writer == writer_of.end() || writer->second == n) continue;
    throw refuse(fmt::format("sequence {} starts from slot {}, which sequence {} stores to.", n,
                             writer->first, writer->second));
  }
}

}  // namespace

void Call::bind_slots() {
  check_shapes(*this);
  int64_t checkpoints = 0;
  for (int64_t n = 0; n < std::ssize(sequences_); ++n) {
    Sequence& sequence = sequences_[n];
    if (pooled()) sequence.state = start_slot(*this, n);
    sequence.fresh = has(*this, kHasInitialState) && index_at(*this, kHasInitialState, n) == 0;
    if (sequence.state >= 0) check_values(*this, n);
    if (serving_) checkpoints += checkpoint_count(sequence.length(), checkpoint_interval(*this));
  }
  if (pooled()) check_pool(*this);
  if (serving_) sizes_.insert({{"NS", std::ssize(sequences_)}, {"NC", checkpoints}});
}

std::vector<std::string> serving_features(const Call& call) {
  std::vector<std::string> names = serving_features(call.op());
  std::erase_if(names, [&](const std::string& name) { return !call.holds(name); });
  return names;
}

std::optional<DType> declared_state_dtype(const Call& call) {
  if (!call.holds(kStateDtype)) return std::nullopt;
  const OptionSpec* option = call.op().find_option(kStateDtype);
  return option != nullptr && option->serving ? parse_dtype(call.word(kStateDtype)) : std::nullopt;
}

std::vector<int64_t> parents_of(const Call& call, const Sequence& sequence) {
  std::vector<int64_t> parents(sequence.length());
  std::iota(parents.begin(), parents.end(), -1);
  for (int64_t t = 0; t < sequence.length() && has(call, kParentTokens); ++t)
    parents[t] = std::max<int64_t>(index_at(call, kParentTokens, token_position(call, sequence, t)), -1);
  return parents;
}

int64_t checkpoint_count(int64_t length, std::optional<int64_t> interval) {
  return interval ? length / *interval : (length + kUsualChunk - 1) / kUsualChunk;
}

std::vector<StateStore> state_stores(const Call& call, const Field& output) {
  std::vector<StateStore> stores;
  const Condition& when = output.output->when;
  int64_t next_checkpoint = 0;
  for (int64_t n = 0; n < std::ssize(call.sequences()); ++n) {
    const Sequence& sequence = call.sequences()[n];
    const auto add = [&](int64_t token, int64_t position) {
      if (sequence.state >= 0) stores.push_back({n, token, position});
    };
    if (!output.output->serving) {
      if (sequence.state >= 0) add_pool_stores(call, n, stores);
    } else if (when == kOutputTokenStates) {
      for (int64_t t = 0; t < sequence.length(); ++t) add(t, token_position(call, sequence, t));
    } else if (when == kCheckpointOffsets) {
      if (const int64_t tokens = index_at(call, kCheckpointOffsets, n); tokens > 0) add(tokens - 1, n);
    } else {
      const std::optional<int64_t> interval = checkpoint_interval(call);
      for (int64_t i = 0; i < checkpoint_count(sequence.length(), interval); ++i)
        add((interval ? (i + 1) * *interval : i * kUsualChunk) - 1, next_checkpoint++);
    }
  }
  return stores;
}

}  // namespace fla_verify
