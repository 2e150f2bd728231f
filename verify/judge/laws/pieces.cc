#include "verify/judge/laws/pieces.h"

#include <algorithm>

namespace fla_verify {
namespace {

std::vector<int64_t> positions_of(const Field& field, const std::vector<Sequence>& pieces) {
  std::vector<int64_t> positions;
  for (const Sequence& piece : pieces) {
    const auto [first, count] = field.positions_of(piece);
    for (int64_t i = 0; i < count; ++i) positions.push_back(first + i);
  }
  return positions;
}

int64_t position_size(const Field& field) { return field.heads() * element_count(field.sizes()); }

// The positions follow each other along the innermost of B, T and N.
Tensor gathered(const Field& field, const Tensor& tensor, const std::vector<int64_t>& positions) {
  Shape shape = field.shape;
  shape.front() = 1;
  shape[std::max(field.axis("T"), 0)] = std::ssize(positions);
  return tensor.reshaped({field.positions(), position_size(field)}).take(0, positions).reshaped(shape);
}

Tensor offsets_of(const std::vector<Sequence>& pieces, DType dtype) {
  std::vector<double> offsets{0};
  for (const Sequence& piece : pieces)
    offsets.push_back(offsets.back() + static_cast<double>(piece.length()));
  return {dtype, {std::ssize(offsets)}, offsets};
}

// The axis along which copies follow each other, or -1.
int copy_axis(const Call& call, const Field& field) {
  return field.per_token() ? field.axis(call.packed() ? "T" : "B") : field.axis("N");
}

}  // namespace

Tensor part_of(const Field& field, const Tensor& tensor, const std::vector<Sequence>& pieces) {
  return field.is_shared() ? tensor : gathered(field, tensor, positions_of(field, pieces));
}

Call call_of_pieces(const Call& call, const std::vector<Sequence>& pieces, bool packed) {
  std::vector<Sequence> tokens = pieces;
  Tensors tensors;
  if (packed) {
    const std::string name = offsets_input().name;
    const Tensor& offsets = tensors[name] = offsets_of(pieces, call.tensor(name).dtype());
    tokens.push_back({0, static_cast<int64_t>(offsets.values().back()), call.size("T")});
  }
  for (const Field& field : call.arguments()) {
    if (field.input == nullptr || !field.input->is_index())
      tensors[field.name] = part_of(field, call.tensor(field.name), field.per_token() ? tokens : pieces);
  }
  return {call.op(), std::move(tensors), call.options()};
}

void put_back(const Call& call, const std::vector<Sequence>& pieces, const Tensors& results, Tensors& whole) {
  for (const Field& field : call.results()) {
    const auto from = results.find(field.name);
    const auto to = whole.find(field.name);
    if (from == results.end() || to == whole.end() || field.is_shared()) continue;
    const std::vector<int64_t> positions = positions_of(field, pieces);
    const DType dtype = to->second.dtype();
    const Tensor part = from->second.dtype() == dtype ? from->second : from->second.cast(dtype);
    const size_t bytes = position_size(field) * size_of(dtype);
    to->second = to->second.clone();
    for (int64_t i = 0; i < std::ssize(positions); ++i) {
      std::copy_n(&part.bytes()[i * bytes], bytes, &to->second.bytes()[positions[i] * bytes]);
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
    const Role role = field.input != nullptr ? field.input->role : Role::plain;
    if (role == Role::offsets) {
      tensor = offsets_of(sequences, field.dtype);
    } else if (role == Role::slots) {
      const std::vector<int64_t> slots = positions_of(field, sequences);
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
