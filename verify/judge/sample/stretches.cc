#include "verify/judge/sample/stretches.h"

#include <algorithm>

#include "reference/core/evaluate.h"
#include "verify/judge/laws/pieces.h"

namespace fla_verify {
namespace {

constexpr int64_t kShortest = 2 * kUsualChunk;
constexpr int64_t kMostInSequence = 256;  // each keeps two states

}  // namespace

Stretches::Stretches(const Call& call) : call_(call), resumable_(call.with_final_states()) {
  if (call.default_precision() >= Precision::fp16) rounding_ = {Rounding::Kind::nearest, Precision::fp32};
  const int64_t length = kShortest * std::max<int64_t>(call.longest() / (kShortest * kMostInSequence), 1);
  for (const Sequence& sequence : call.sequences()) {
    const int64_t cuts = std::max<int64_t>(sequence.length() / length - 1, 0);
    for (int64_t cut = 0; cut <= cuts; ++cut) {
      Sequence& tokens = stretches_.emplace_back(Stretch{sequence}).tokens;
      tokens.begin += cut * length;
      if (cut < cuts) tokens.end = tokens.begin + length;
    }
  }
  for (int64_t index = 0; index < count(); ++index) {
    if (ends(index)) continue;
    const Tensors outputs = evaluate_chunked(call_of(index, index).forward_only(), rounding_);
    for (const OutputSpec& state : call.op().outputs) {
      if (!state.resumes.empty()) stretches_[index + 1].states[state.resumes] = outputs.at(state.name);
    }
  }
}

Tensors Stretches::evaluate(int64_t index) {
  Tensors results = evaluate_chunked(call_of(index, index), rounding_);
  for (const OutputSpec& state : call_.op().outputs) {
    if (!state.resumes.empty() && call_.backward() && !begins(index))
      stretches_[index - 1].cotangents["d" + state.name] = results.at("d" + state.resumes);
  }
  return results;
}

Sequence Stretches::tokens_of(int64_t first, int64_t last) const {
  Sequence tokens = stretches_[first].tokens;
  tokens.end = stretches_[last].tokens.end;
  return tokens;
}

Call Stretches::call_of(int64_t first, int64_t last) const {
  Tensors carried = stretches_[first].states;
  carried.insert(stretches_[last].cotangents.begin(), stretches_[last].cotangents.end());
  return call_of_pieces(resumable_, {tokens_of(first, last)}).with(carried);
}

Tensors Stretches::share_of(int64_t first, int64_t last, const Tensors& results) const {
  Tensors share;
  for (const auto& [name, tensor] : results) {
    const Field& field = *call_.find_field(name);
    const bool has_state = field.kind == Field::Kind::output ? ends(last) : begins(first);
    if (field.per_token() || (field.per_sequence() && has_state))
      share[name] = part_of(field, tensor, {tokens_of(first, last)});
  }
  return share;
}

}  // namespace fla_verify
