#include "verify/judge/laws/laws.h"

#include <algorithm>

#include "reference/core/serving.h"
#include "verify/judge/laws/agreement.h"
#include "verify/judge/laws/pieces.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int64_t kDecodeSteps = 3;

// That can run in calls of their own. The scenarios do that for serving calls.
std::vector<Sequence> live_sequences(const Call& call) {
  if (call.serving()) return {};
  return filtered(call.sequences(), [](const Sequence& s) { return s.state >= 0 && s.length() > 0; });
}

std::optional<Sequence> longest_sequence(const Call& call) {
  const std::vector<Sequence> live = live_sequences(call);
  const auto longest = std::ranges::max_element(live, {}, &Sequence::length);
  return longest == live.end() || longest->length() < 2 ? std::nullopt : std::optional(*longest);
}

// A pool stays a pool, of one slot, since a kernel may take nothing else.
Call call_of(const Call& call, const Sequence& piece) {
  Call alone = call_of_pieces(call, {piece});
  if (!call.pooled()) return alone;
  const std::string& slots = call.op().find_input(Role::slots)->name;
  return alone.with({{slots, Tensor(call.tensor(slots).dtype(), {1})}});
}

int64_t cut_in(const Sequence& s, RandomKey key) { return s.begin + 1 + key.below(s.length() - 1); }

Tensors overlay(Tensors whole, const Tensors& changed) {
  for (auto& [name, tensor] : whole) {
    if (const auto found = changed.find(name); found != changed.end()) tensor = found->second;
  }
  return whole;
}

std::optional<Tensors> causality(const Trial& trial) {
  std::optional<Sequence> prefix = longest_sequence(trial.call);
  if (!prefix) return std::nullopt;
  prefix->end = cut_in(*prefix, trial.key);
  Tensors part = trial.run(call_of(trial.call.forward_only(), *prefix));
  for (const OutputSpec& output : trial.call.op().outputs) {
    if (!output.causal || !output.resumes.empty()) part.erase(output.name);
  }
  Tensors whole = trial.results;
  put_back(trial.call, {*prefix}, part, whole);
  return whole;
}

std::optional<Tensors> packed_equals_separate(const Trial& trial) {
  const std::vector<Sequence> live = live_sequences(trial.call);
  if (live.empty() || (trial.call.size("B") == 1 && !trial.call.packed())) return std::nullopt;
  Tensors whole = trial.results;
  const int64_t first = trial.key.below(std::ssize(live));
  for (int64_t i = 0; i < std::min<int64_t>(std::ssize(live), 2); ++i) {
    const Sequence& alone = live[(first + i) % live.size()];
    put_back(trial.call, {alone}, trial.run(call_of(trial.call, alone)), whole);
  }
  return whole;
}

// The same shapes at the same addresses, with other offsets: what a cache keyed by address gets wrong.
std::optional<Tensors> previous_call(const Trial& trial) {
  std::vector<Sequence> order = trial.call.sequences();
  if (order.size() < 2 || !trial.call.packed() || trial.call.pooled() || trial.call.serving())
    return std::nullopt;
  std::ranges::rotate(order, order.begin() + 1);
  trial.run(trial.call);
  Tensors whole = trial.results;
  put_back(trial.call, order, trial.run(call_of_pieces(trial.call, order, true)), whole);
  return whole;
}

// Each tensor with tokens, with the same ones in `entries` batch entries.
Tensors rebatched(const Call& call, Tensors tensors, int64_t entries) {
  for (auto& [name, tensor] : tensors) {
    if (!call.find_field(name)->per_token()) continue;
    Shape shape = tensor.shape();
    shape[0] = entries;
    shape[1] = call.size("T") / entries;
    tensor = tensor.reshaped(shape);
  }
  return tensors;
}

// Offsets that run through two batch entries. Many kernels do not take that, and may even say so by wrong
// outputs. One whose outputs are right invites training on such calls, so its gradients must be right too.
std::optional<Tensors> batched_equals_packed(const Trial& trial) {
  const Call& call = trial.call;
  const int64_t tokens = call.size("T");
  if (!call.op().offsets_span_batch || !call.packed() || !call.backward() || tokens == 0 || tokens % 2 != 0 ||
      call.sequences().back().end != tokens)
    return std::nullopt;
  const Call batched(call.op(), rebatched(call, call.tensors(), 2), call.options());
  const Tensors outputs = rebatched(call, trial.attempt(batched.forward_only()), 1);
  const Tensors restated = overlay(trial.results, outputs);
  if (outputs.empty() || !suspect_groups(call, trial.results, restated, call.default_precision()).empty())
    return std::nullopt;
  return overlay(trial.results, rebatched(call, trial.run_in_layout(batched, Layout::dense), 1));
}

// An input that shares a type key with another must have that one's type. Any other may have `otherwise`.
DType type_for(const Call& call, const InputSpec& input, DType otherwise) {
  const auto shares_type = [&](const Field& field) {
    return field.input != nullptr && field.input->type == input.type && !parse_dtype(input.type);
  };
  if (input.role == Role::state && otherwise != DType::fp64)
    otherwise = declared_state_dtype(call).value_or(otherwise);
  const Field* other = first_where(call.arguments(), shares_type);
  return other != nullptr ? other->dtype : otherwise;
}

// Runs a sequence in parts that end at `ends`, handing the states from each to the next.
std::optional<Tensors> run_in_parts(const Trial& trial, Sequence part, const std::vector<int64_t>& ends) {
  const Operator& op = trial.call.op();
  if (std::ranges::all_of(op.outputs, [](const OutputSpec& o) { return o.resumes.empty(); }))
    return std::nullopt;
  const Call forward = trial.call.forward_only().with_final_states();
  Tensors whole = trial.results, carried;
  for (const int64_t end : ends) {
    part.end = end;
    const Tensors results = trial.run(call_of(forward, part).with(carried));
    for (const OutputSpec& state : op.outputs) {
      if (state.resumes.empty()) continue;
      if (!results.contains(state.name)) return std::nullopt;
      const Tensor& given = results.at(state.name);
      carried[state.resumes] = given.cast(type_for(forward, *op.find_input(state.resumes), given.dtype()));
    }
    put_back(trial.call, {part}, results, whole);
    part.begin = end;
  }
  return whole;
}

std::optional<Tensors> split_and_resume(const Trial& trial) {
  const std::optional<Sequence> s = longest_sequence(trial.call);
  return s ? run_in_parts(trial, *s, {cut_in(*s, trial.key), s->end}) : std::nullopt;
}

std::optional<Tensors> prefill_then_decode(const Trial& trial) {
  const std::optional<Sequence> s = longest_sequence(trial.call);
  if (!s) return std::nullopt;
  std::vector<int64_t> ends;
  for (int64_t end = std::max(s->begin + 1, s->end - kDecodeSteps); end <= s->end; ++end) ends.push_back(end);
  return run_in_parts(trial, *s, ends);
}

std::vector<int64_t> counting(int64_t count, int64_t first, int64_t multiplier, int64_t divisor) {
  std::vector<int64_t> indices(count);
  for (int64_t i = 0; i < count; ++i) indices[i] = first + i * multiplier / divisor;
  return indices;
}

Tensor add(const Tensor& a, const Tensor& b) {
  std::vector<double> sum = a.values();
  std::ranges::transform(sum, b.values(), sum.begin(), std::plus<>());
  return {DType::fp64, a.shape(), sum};
}

std::optional<Tensors> grouped_equals_repeated(const Trial& trial) {
  const int64_t heads = trial.call.size("H"), group = trial.call.group_size();
  if (group == 1) return std::nullopt;
  const bool shared_cotangent = std::ranges::any_of(trial.call.arguments(), [](const Field& f) {
    return f.kind == Field::Kind::cotangent && f.axis("H") >= 0;
  });
  const Call call = shared_cotangent ? trial.call.forward_only() : trial.call;

  Tensors repeated;
  for (const Field& field : call.arguments()) {
    if (field.axis("H") < 0) continue;
    repeated[field.name] =
        call.tensor(field.name).take(field.axis("H"), counting(heads * group, 0, 1, group));
  }
  Tensors results = trial.run(call.with(repeated));
  for (auto& [name, tensor] : results) {
    const Field& field = *call.find_field(name);
    const int axis = field.axis("H");
    if (axis < 0) continue;
    Tensor total = tensor.take(axis, counting(heads, 0, group, 1));
    for (int64_t member = 1; member < group && field.kind == Field::Kind::gradient; ++member) {
      total = add(total, tensor.take(axis, counting(heads, member, group, 1)));
    }
    tensor = total;
  }
  return overlay(trial.results, results);
}

std::optional<Tensors> absent_equals_neutral(const Trial& trial) {
  const Call& call = trial.call;
  Tensors neutral;
  for (const InputSpec& input : call.op().inputs) {
    const bool allowed = std::ranges::all_of(input.needs, [&](const Condition& c) { return call.holds(c); });
    if (!input.neutral || !allowed || call.find(input.name) != nullptr) continue;
    Shape shape;
    for (const std::string& axis : input.axes) shape.push_back(call.size(axis));
    const DType wide = call.default_precision() == Precision::fp64 ? DType::fp64 : DType::fp32;
    neutral[input.name] =
        Tensor(type_for(call, input, wide), shape, std::vector<double>(element_count(shape), *input.neutral));
  }
  for (const Field& field : call.results()) {
    if (!call.backward() || field.output == nullptr || field.output->cotangent == Presence::rare) continue;
    if (call.find("d" + field.name) == nullptr) neutral["d" + field.name] = Tensor(field.dtype, field.shape);
  }
  if (neutral.empty()) return std::nullopt;
  return overlay(trial.results, trial.run(call.with(neutral)));
}

// Deals the elements of the named tensors out to two calls, with zeros in their places, and adds the results.
Tensors sum_of_halves(const Trial& trial, const Call& call, const std::vector<std::string>& names) {
  Tensors halves[2];
  for (const std::string& name : names) {
    const Tensor& tensor = call.tensor(name);
    const size_t size = size_of(tensor.dtype());
    for (Tensors& half : halves) half[name] = tensor.clone();
    const std::span<std::byte> bytes[] = {halves[0][name].bytes(), halves[1][name].bytes()};
    for (int64_t i = 0; i < tensor.size(); ++i) {
      std::ranges::fill(bytes[trial.key.at(i).below(2)].subspan(i * size, size), std::byte{0});
    }
  }
  Tensors sum = trial.run(call.with(halves[0]));
  const Tensors other = trial.run(call.with(halves[1]));
  for (auto& [name, tensor] : sum) tensor = add(tensor, other.at(name));
  return sum;
}

// Outputs are linear in the inputs that the description names, and gradients in the cotangents.
std::optional<Tensors> linearity(const Trial& trial) {
  const Call& call = trial.call;
  Tensors changed;
  const std::vector<std::string>& linear_in = call.results().front().output->linear_in;
  const std::vector<std::string> inputs =
      filtered(linear_in, [&](const std::string& name) { return call.holds(name); });
  const bool raw = std::ranges::any_of(inputs, [&](const std::string& name) {
    const Condition& when = call.op().find_input(name)->raw_when;
    return !when.empty() && call.holds(when);
  });
  if (!inputs.empty() && !raw) {
    changed = sum_of_halves(trial, call.forward_only(), inputs);
    std::erase_if(changed, [&](const auto& entry) {
      return call.op().find_output(entry.first)->linear_in != linear_in;
    });
  }
  if (call.backward()) {
    const auto cotangents =
        filtered(call.arguments(), [](const Field& f) { return f.kind == Field::Kind::cotangent; });
    for (const auto& [name, tensor] : sum_of_halves(trial, call, mapped(cotangents, &Field::name))) {
      if (call.find_field(name)->kind == Field::Kind::gradient) changed[name] = tensor;
    }
  }
  return changed.empty() ? std::nullopt : std::optional(overlay(trial.results, changed));
}

// A small call reaches far by its own strides. Any other call does as the second of two batch entries,
// since a GPU must map a page for every slice, and tokens would make thousands.
std::optional<Tensors> far_equals_near(const Trial& trial) {
  constexpr int64_t kFewSlices = 16;
  const Call& call = trial.call;
  const int64_t slices = call.size("B") > 1 ? call.size("B") : call.size("T");
  if (slices > 1 && std::max(slices, call.size("N")) <= kFewSlices) {
    return overlay(trial.results, trial.run_in_layout(call, Layout::far));
  }
  const std::vector<Sequence> live = live_sequences(call);
  if (live.empty() || !call.op().has_axis("B")) return std::nullopt;
  const Call near = call_of(call, live.back());
  const Tensors both = trial.run_in_layout(repeat_call(near, 2), Layout::far);
  Tensors whole = trial.results;
  put_back(call, {live.back()}, results_of_copy(near, both, 2, 1), whole);
  return whole;
}

}  // namespace

const std::vector<Law>& laws() {
  static const std::vector<Law> all{
      {"causality", "the later tokens are left out", causality},
      {"packed_equals_separate", "a sequence runs alone", packed_equals_separate, /*regroups=*/true},
      {"split_and_resume", "a sequence is split and resumed from its state", split_and_resume},
      {"prefill_then_decode", "the last tokens are decoded one at a time", prefill_then_decode},
      {"grouped_equals_repeated", "shared heads are repeated", grouped_equals_repeated},
      {"absent_equals_neutral", "absent tensors are given with their neutral values", absent_equals_neutral},
      {"linearity", "it is computed as the sum of two parts", linearity, /*regroups=*/false, /*costly=*/true},
      {"previous_call", "the next call has the same shapes and the sequences in another order", previous_call,
       /*regroups=*/true},
      {"batched_equals_packed", "the offsets run through two batch entries", batched_equals_packed},
      {"far_equals_near", "the tensors reach past element 2^31", far_equals_near},
  };
  return all;
}

}  // namespace fla_verify
