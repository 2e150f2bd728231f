#include "fuzz/controls/serving.h"

#include <algorithm>
#include <ranges>

namespace fla_verify::controls {
namespace {

constexpr int64_t kChunk = 64;

bool has_option(const FlaCall& call, const char* name) { return fla_option(&call, name) != nullptr; }

int64_t interval_of(const FlaCall& call) {
  const FlaOption* interval = fla_option(&call, "checkpoint_interval");
  return interval != nullptr ? static_cast<int64_t>(interval->number) : 0;
}

}  // namespace

bool is_serving(const FlaCall& call) {
  for (const auto word : std::views::split(std::string_view(kServingFeatures), ',')) {
    const std::string name(word.begin(), word.end());
    if (name != "state_dtype" &&
        (fla_tensor(&call, name.c_str()) != nullptr || has_option(call, name.c_str())))
      return true;
  }
  return false;
}

const FlaTensor* ServingLaunch::find(std::string_view name) const {
  const std::span tensors(call().tensors, call().tensor_count);
  const auto found = std::ranges::find(tensors, name, &FlaTensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

int64_t ServingLaunch::index(std::string_view name, int64_t flat) const {
  const DLTensor& tensor = find(name)->tensor;
  return tensor.dtype.bits == 64 ? static_cast<const int64_t*>(tensor.data)[flat]
                                 : static_cast<const int32_t*>(tensor.data)[flat];
}

int64_t ServingLaunch::start_column(int64_t n) const {
  return std::max<int64_t>(index("num_accepted_tokens", n) - 1, 0);
}

bool ServingLaunch::is_fresh(int64_t n) const {
  return find("has_initial_state") != nullptr && index("has_initial_state", n) == 0;
}

int64_t ServingLaunch::parent(const Sequence& sequence, int64_t token) const {
  if (find("parent_tokens") == nullptr) return token - 1;
  const int64_t first = sequence.batch * output().tensor.shape[1] + sequence.begin;
  return std::max<int64_t>(index("parent_tokens", first + token), -1);
}

int64_t ServingLaunch::final_slot(int64_t n, const Sequence& sequence) const {
  if (find("final_state_indices") != nullptr) return index("final_state_indices", n);
  const bool by_token = find("num_accepted_tokens") != nullptr || find("token_state_indices") != nullptr;
  return by_token || has_option(call(), "disable_state_update") ? -1 : sequence.state;
}

int64_t ServingLaunch::checkpoint_count(const Sequence& sequence) const {
  const int64_t length = sequence.end - sequence.begin, interval = interval_of(call());
  return interval > 0 ? length / interval : (length + kChunk - 1) / kChunk;
}

Window ServingLaunch::state_window(const FlaTensor& tensor, int64_t first, int64_t head) const {
  const int64_t *shape = tensor.tensor.shape + tensor.tensor.ndim,
                *strides = tensor.tensor.strides + tensor.tensor.ndim;
  return {first + head * strides[-3], shape[-2], shape[-1], strides[-2], strides[-1]};
}

Matrix ServingLaunch::as_stored(const Matrix& state) const {
  const auto is_state = [](const FlaTensor& t) { return std::string_view(t.name).ends_with("_state"); };
  const std::span tensors(call().tensors, call().tensor_count);
  const auto typed = std::ranges::find_if(tensors, is_state);
  if (typed == tensors.end()) return state;
  std::vector<float> memory(state.data.size());
  FlaTensor scratch = *typed;
  scratch.tensor.data = memory.data();
  const Window window{0, state.rows, state.columns, state.columns, 1};
  store(scratch, window, state);
  return load(scratch, window);
}

std::vector<Matrix> ServingLaunch::scan(int64_t n, const Sequence& sequence, int64_t head) {
  const FlaTensor& o = output();
  Head token{.op = call().op};
  for (const FlaOption& option : std::span(call().options, call().option_count))
    token.options[option.name] = static_cast<float>(option.number);

  Matrices inputs;
  for (const FlaTensor& tensor : std::span(call().tensors, call().tensor_count)) {
    const DLTensor& t = tensor.tensor;
    if (tensor.access != FLA_READ || t.dtype.code == kDLInt || &tensor == find("initial_state")) continue;
    const bool is_weight = t.ndim < 3;
    const int64_t own_head = head / (o.tensor.shape[2] / t.shape[is_weight ? 0 : 2]);
    (is_weight ? token.tensors : inputs)[tensor.name] = load(tensor, locate(tensor, sequence, own_head));
  }

  const int64_t V = o.tensor.shape[3];
  std::vector<Matrix> states{inputs.contains("k") ? Matrix(inputs.at("k").columns, V)
                                                  : Matrix(V, inputs.at("B").columns)};
  if (const FlaTensor* pool = find("initial_state"); pool != nullptr && !is_fresh(n))
    states[0] = load(*pool, state_window(*pool, sequence.state * slot_stride(pool->tensor), head));

  // As engines do, a tree takes a parent's state as it was stored.
  const bool rounds = has_option(call(), "round_each_token") || find("parent_tokens") != nullptr;
  Matrix outputs(sequence.end - sequence.begin, V);
  for (int64_t t = 0; t < outputs.rows; ++t) {
    for (const auto& [name, rows] : inputs) token.tensors[name] = rows_of(rows, t, 1);
    token.tensors["initial_state"] = states[parent(sequence, t) + 1];
    const Matrices results = compute(token);
    put_rows(outputs, t, results.at(o.name));
    states.push_back(rounds ? as_stored(results.at("final_state")) : results.at("final_state"));
  }
  store(o, locate(o, sequence, head), outputs);
  return states;
}

void ServingLaunch::store_states(int64_t n, const Sequence& sequence, int64_t head, int64_t first_checkpoint,
                                 const std::vector<Matrix>& states) const {
  const auto put = [&](std::string_view name, int64_t position, int64_t tokens) {
    const FlaTensor* to = find(name);
    if (to != nullptr && position >= 0)
      store(*to, state_window(*to, position * slot_stride(to->tensor), head), states.at(tokens));
  };
  const int64_t length = sequence.end - sequence.begin, interval = interval_of(call());
  for (int64_t t = 0; t < length; ++t) {
    if (find("num_accepted_tokens") != nullptr && !has_option(call(), "disable_state_update"))
      put("final_state", index("state_indices", n * find("state_indices")->tensor.shape[1] + t), t + 1);
    if (find("token_state_indices") != nullptr) {
      const int64_t position = sequence.batch * output().tensor.shape[1] + sequence.begin + t;
      put("final_state", index("token_state_indices", position), t + 1);
    }
    const FlaTensor* to = find("token_states");
    if (to == nullptr || row_of_token_states(sequence) >= to->tensor.shape[0]) continue;
    const int64_t* strides = to->tensor.strides;
    const int64_t first = row_of_token_states(sequence) * strides[0] + (sequence.begin + t) * strides[1];
    store(*to, state_window(*to, first, head), states[t + 1]);
  }
  put("final_state", final_slot(n, sequence), length);

  if (find("checkpoint_offsets") != nullptr && index("checkpoint_offsets", n) > 0)
    put("checkpoint_state", n, checkpoint_tokens(index("checkpoint_offsets", n)));
  for (int64_t i = 0; i < checkpoint_count(sequence); ++i) {
    put(interval > 0 ? "checkpoints" : "chunk_states", first_checkpoint + i,
        checkpoint_tokens(interval > 0 ? (i + 1) * interval : i * kChunk));
  }
}

void ServingLaunch::serve() {
  int64_t n = 0, first_checkpoint = 0;
  for (Sequence sequence : sequences()) {
    if (find("num_accepted_tokens") != nullptr) {
      const int64_t entry = n * find("state_indices")->tensor.shape[1] + start_column(n);
      sequence.state = index("state_indices", std::max<int64_t>(entry, 0));
    }
    for (int64_t head = 0; head < output().tensor.shape[2] && sequence.state >= 0; ++head)
      store_states(n, sequence, head, first_checkpoint, scan(n, sequence, head));
    first_checkpoint += checkpoint_count(sequence);
    ++n;
  }
}

}  // namespace fla_verify::controls
