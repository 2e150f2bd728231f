#include "verify/judge/laws/pieces.h"

#include <algorithm>
#include <numeric>

namespace fla_verify {
namespace {

bool has_tokens(const Field& field) { return field.axis("T") >= 0; }
bool has_role(const Field& field, Role role) { return field.input != nullptr && field.input->role == role; }
bool has_states(const Field& field) { return field.axis("N") >= 0 && !has_role(field, Role::slots); }

// Indices among the B * T tokens.
std::vector<int64_t> token_indices(const Call& call, const std::vector<Sequence>& pieces) {
  std::vector<int64_t> indices;
  for (const Sequence& piece : pieces) {
    for (int64_t t = piece.begin; t < piece.end; ++t) indices.push_back(piece.batch * call.size("T") + t);
  }
  return indices;
}

std::vector<int64_t> state_indices(const std::vector<Sequence>& pieces) {
  std::vector<int64_t> indices(pieces.size());
  std::ranges::transform(pieces, indices.begin(), &Sequence::state);
  return indices;
}

Tensor offsets_of(const std::vector<Sequence>& pieces, DType dtype) {
  std::vector<double> offsets{0};
  for (const Sequence& piece : pieces)
    offsets.push_back(offsets.back() + static_cast<double>(piece.length()));
  return {dtype, {std::ssize(offsets)}, offsets};
}

// The axis along which copies follow each other, or -1.
int copy_axis(const Call& call, const Field& field) {
  if (has_tokens(field)) return call.packed() ? 1 : 0;
  return field.axis("N");
}

}  // namespace

Call call_of_pieces(const Call& call, const std::vector<Sequence>& pieces, bool packed) {
  std::vector<int64_t> tokens = token_indices(call, pieces);
  const int64_t all_tokens = call.size("B") * call.size("T");
  while (packed && std::ssize(tokens) < all_tokens) tokens.push_back(std::ssize(tokens));

  Tensors tensors;
  for (const Field& field : call.arguments()) {
    const Tensor& tensor = call.tensor(field.name);
    if (has_tokens(field)) {
      Shape flat = field.shape;
      flat[0] = 1;
      flat[1] = all_tokens;
      tensors[field.name] = tensor.reshaped(flat).take(1, tokens);
    } else if (has_states(field)) {
      tensors[field.name] = tensor.take(0, state_indices(pieces));
    } else if (is_floating(field.dtype)) {
      tensors[field.name] = tensor;
    }
  }
  if (packed) {
    const std::string& name = call.op().find_input(Role::offsets)->name;
    tensors[name] = offsets_of(pieces, call.packed() ? call.tensor(name).dtype() : DType::int32);
  }
  return {call.op(), std::move(tensors), call.options()};
}

void put_back(const Call& call, const std::vector<Sequence>& pieces, const Tensors& results, Tensors& whole) {
  for (const Field& field : call.results()) {
    const auto from = results.find(field.name);
    const auto to = whole.find(field.name);
    if (from == results.end() || to == whole.end() || !(has_tokens(field) || has_states(field))) continue;
    const std::vector<int64_t> indices =
        has_tokens(field) ? token_indices(call, pieces) : state_indices(pieces);
    std::vector<double> block(
        element_count({field.shape.begin() + (has_tokens(field) ? 2 : 1), field.shape.end()}));
    to->second = to->second.clone();
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      from->second.read(i * std::ssize(block), block);
      to->second.write(indices[i] * std::ssize(block), block);
    }
  }
}

Call repeat_call(const Call& call, int64_t count) {
  const int64_t used = call.sequences().back().end;
  std::vector<Sequence> sequences;
  for (int64_t copy = 0; copy < count; ++copy) {
    for (Sequence sequence : call.sequences()) {
      sequence.state += sequence.state < 0 ? 0 : copy * call.size("N");
      sequences.push_back(sequence);
    }
  }
  Tensors tensors;
  for (const Field& field : call.arguments()) {
    Tensor tensor = call.tensor(field.name);
    const int axis = copy_axis(call, field);
    if (has_role(field, Role::offsets)) {
      tensor = offsets_of(sequences, field.dtype);
    } else if (has_role(field, Role::slots)) {
      const std::vector<int64_t> slots = state_indices(sequences);
      tensor = Tensor(field.dtype, {std::ssize(slots)}, std::vector<double>(slots.begin(), slots.end()));
    } else if (axis >= 0) {
      const int64_t length = axis == 1 ? used : field.shape[axis];
      std::vector<int64_t> indices(length * count);
      for (int64_t i = 0; i < std::ssize(indices); ++i) indices[i] = i % length;
      tensor = tensor.take(axis, indices);
    }
    tensors[field.name] = tensor;
  }
  return {call.op(), std::move(tensors), call.options()};
}

Tensors results_of_copy(const Call& call, const Tensors& results, int64_t count, int64_t copy) {
  Tensors part;
  for (const Field& field : call.results()) {
    const auto found = results.find(field.name);
    const int axis = copy_axis(call, field);
    if (found == results.end() || axis < 0) continue;
    const int64_t length = found->second.shape()[axis] / count;
    Shape tail = field.shape;  // tokens past the last offset, which the copies leave out
    tail[axis] -= length;
    const Tensor parts[] = {found->second.slice(axis, copy * length, (copy + 1) * length),
                            Tensor(found->second.dtype(), tail)};
    part[field.name] = concatenate(parts, axis);
  }
  return part;
}

}  // namespace fla_verify
