#include "verify/explain/diagnose/cut.h"

#include <algorithm>

#include "reference/core/evaluate.h"

namespace fla_verify {
namespace {

// A file of the new call, with each old result that `keep` returns and the new call still has.
template <class Keep>
CaseFile with_call(const CaseFile& file, Call call, Keep keep) {
  CaseFile part = {std::move(call), {}, file.precision, file.metadata};
  for (const auto& [name, tensor] : file.results) {
    if (part.call.find_field(name) == nullptr) continue;
    if (std::optional<Tensor> kept = keep(*file.call.find_field(name), tensor)) part.results[name] = *kept;
  }
  return part;
}

Tensor tokens_of(const Field& field, const Tensor& tensor, int64_t begin, int64_t end) {
  return field.axis("T") < 0 ? tensor : tensor.slice(field.axis("T"), begin, end);
}

Call tokens_of(const Call& call, int64_t begin, int64_t end) {
  Tensors tensors;
  for (const Field& field : call.arguments()) {
    tensors[field.name] = tokens_of(field, call.tensor(field.name), begin, end);
  }
  return call.with(tensors);
}

// The state after the first `tokens`.
Tensor state_after(const Call& call, const OutputSpec& state, int64_t tokens) {
  return evaluate_oracle(tokens_of(call.forward_only(), 0, tokens)).at(state.name);
}

Call with_states(const Call& whole, const OutputSpec& state, int64_t begin, int64_t end) {
  const Call call = state.when.empty() ? whole : whole.with_option(state.when, "true");
  const DType type = call.find_field(state.name)->dtype;
  Tensors boundary;
  if (begin > 0) boundary[state.resumes] = state_after(call, state, begin).cast(type);
  if (call.backward() && end < call.size("T")) {
    const Call rest =
        tokens_of(call, end, call.size("T")).with({{state.resumes, state_after(call, state, end)}});
    boundary["d" + state.name] = evaluate_oracle(rest).at("d" + state.resumes).cast(type);
  }
  return tokens_of(call, begin, end).with(boundary);
}

}  // namespace

const OutputSpec* carried_state(const Operator& op) {
  const auto found =
      std::ranges::find_if(op.outputs, [](const OutputSpec& spec) { return !spec.resumes.empty(); });
  return found == op.outputs.end() ? nullptr : &*found;
}

CaseFile cut_group(const CaseFile& file, int64_t head) {
  const int64_t group = head / file.call.group_size();
  return with_call(file, file.call.group(group), [&](const Field& field, const Tensor& tensor) {
    return std::optional(file.call.group_of(field, tensor, group));
  });
}

CaseFile cut_sequence(const CaseFile& file, int64_t sequence) {
  const Call& call = file.call;
  const Sequence& s = call.sequences().at(sequence);
  const auto part = [&](const Field& field, const Tensor& tensor) {
    if (field.axis("N") >= 0) return tensor.slice(field.axis("N"), s.state, s.state + 1);
    if (field.axis("B") < 0) return tensor;
    return tokens_of(field, tensor.slice(field.axis("B"), s.batch, s.batch + 1), s.begin, s.end);
  };
  Tensors tensors;
  for (const Field& field : call.arguments()) {
    if (is_floating(field.dtype)) tensors[field.name] = part(field, call.tensor(field.name));
  }
  return with_call(
      file, Call(call.op(), tensors, call.options()), [&](const Field& field, const Tensor& tensor) {
        const bool summed = field.axis("N") < 0 && field.axis("B") < 0 && call.sequences().size() > 1;
        return summed ? std::nullopt : std::optional(part(field, tensor));
      });
}

CaseFile cut_tokens(const CaseFile& file, int64_t begin, int64_t end) {
  const OutputSpec* state = carried_state(file.call.op());
  if (state == nullptr) begin = 0;
  const bool from_start = begin == 0, to_end = end == file.call.size("T");
  if (from_start && to_end) return file;
  Call call = state != nullptr ? with_states(file.call, *state, begin, end)
                               : tokens_of(file.call.forward_only(), 0, end);
  return with_call(file, std::move(call), [&](const Field& field, const Tensor& tensor) {
    const bool holds = field.kind == Field::Kind::output
                           ? field.output->causal || to_end
                           : field.axis("T") >= 0 || (field.axis("N") >= 0 && from_start);
    return holds ? std::optional(tokens_of(field, tensor, begin, end)) : std::nullopt;
  });
}

}  // namespace fla_verify
