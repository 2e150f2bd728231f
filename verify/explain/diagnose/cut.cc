#include "verify/explain/diagnose/cut.h"

#include <algorithm>

#include "reference/core/evaluate.h"
#include "reference/core/serving.h"
#include "verify/judge/laws/pieces.h"
#include "verify/text/lists.h"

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

// The call from token `begin` on, resumed from the exact states that the tokens before it leave.
Call resumed(const Call& call, int64_t begin, int64_t end, bool as_stored) {
  Tensors states;
  const Tensors before = begin == 0 ? Tensors() : evaluate_oracle(tokens_of(call.forward_only(), 0, begin));
  for (const auto& [name, tensor] : before) {
    const Field& field = *call.find_field(name);
    if (!field.output->resumes.empty())
      states[field.output->resumes] = as_stored ? tensor.cast(field.dtype) : tensor;
  }
  return tokens_of(call, begin, end).with(states);
}

Call with_states(const Call& whole, int64_t begin, int64_t end) {
  const Call call = whole.with_final_states();
  Tensors cotangents;
  if (call.backward() && end < call.size("T")) {
    const Tensors rest = evaluate_oracle(resumed(call, end, call.size("T"), /*as_stored=*/false));
    for (const Field& field : call.results()) {
      if (field.output == nullptr || field.output->resumes.empty()) continue;
      cotangents["d" + field.name] = rest.at("d" + field.output->resumes).cast(field.dtype);
    }
  }
  return resumed(call, begin, end, /*as_stored=*/true).with(cotangents);
}

// The states keep their type.
Call without_serving_options(const Call& call) {
  Options options = call.options();
  std::erase_if(options, [&](const auto& option) {
    return option.first != kStateDtype && call.op().find_option(option.first)->serving;
  });
  return {call.op(), call.tensors(), options};
}

}  // namespace

const OutputSpec* carried_state(const Operator& op) {
  return first_where(op.outputs, [](const OutputSpec& spec) { return !spec.resumes.empty(); });
}

CaseFile cut_group(const CaseFile& file, int64_t head) {
  const int64_t group = head / file.call.heads_per_group();
  return with_call(file, file.call.group(group), [&](const Field& field, const Tensor& tensor) {
    return std::optional(file.call.group_of(field, tensor, group));
  });
}

CaseFile cut_sequence(const CaseFile& file, int64_t sequence) {
  const Call& call = file.call;
  const std::vector<Sequence> piece = {call.sequences().at(std::max<int64_t>(sequence, 0))};
  Call alone = call_of_pieces(without_serving_options(call), piece);
  if (piece.front().fresh) alone = alone.without(carried_state(call.op())->resumes);
  return with_call(file, std::move(alone), [&](const Field& field, const Tensor& tensor) {
    const bool summed = field.is_shared() && call.sequences().size() > 1;
    const bool moved = call.serving() && (field.holds_states() || call.holds(kParentTokens));
    return summed || moved ? std::nullopt : std::optional(part_of(field, tensor, piece));
  });
}

CaseFile cut_tokens(const CaseFile& file, int64_t begin, int64_t end) {
  const OutputSpec* state = carried_state(file.call.op());
  if (state == nullptr) begin = 0;
  const bool from_start = begin == 0, to_end = end == file.call.size("T");
  if (from_start && to_end) return file;
  Call call =
      state != nullptr ? with_states(file.call, begin, end) : tokens_of(file.call.forward_only(), 0, end);
  return with_call(file, std::move(call), [&](const Field& field, const Tensor& tensor) {
    const bool holds = field.kind == Field::Kind::output
                           ? field.output->causal || to_end
                           : field.axis("T") >= 0 || (field.axis("N") >= 0 && from_start);
    return holds ? std::optional(tokens_of(field, tensor, begin, end)) : std::nullopt;
  });
}

}  // namespace fla_verify
