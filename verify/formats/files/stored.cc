#include "verify/formats/files/stored.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "reference/tensor/error.h"
#include "verify/formats/files/names.h"
#include "verify/plugin/strided.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are copied to and from files as they are");

constexpr std::size_t kLargestRank = 32;
constexpr uint64_t kLargestExtent = uint64_t{1} << 56;
constexpr uint64_t kLargestEmptyExtent = 1 << 20;  // no bytes back an empty tensor's other axes

struct ElementType {
  std::string_view name;
  std::array<std::string_view, 4> aliases;
  std::size_t bytes;
  DType loaded;
  bool guessed = false;
};

constexpr std::array<ElementType, 16> kTypes = {{
    {"float64", {"f64", "fp64", "f8", "double"}, 8, DType::fp64},
    {"float32", {"f32", "fp32", "f4", "float"}, 4, DType::fp32},
    {"float16", {"f16", "fp16", "f2", "half"}, 2, DType::fp16},
    {"bfloat16", {"bf16"}, 2, DType::bf16},
    {"float8_e4m3fn", {"f8_e4m3", "fp8_e4m3"}, 1, DType::fp8_e4m3},
    {"float8_e5m2", {"f8_e5m2", "fp8_e5m2"}, 1, DType::fp8_e5m2},
    {"int64", {"i64", "long"}, 8, DType::int64},
    {"int32", {"i32", "i4", "int"}, 4, DType::int32},
    {"uint64", {"u64"}, 8, DType::int64},
    {"uint32", {"u32", "u4"}, 4, DType::int64},
    {"int8", {"i8", "i1"}, 1, DType::int64},
    {"uint8", {"u8", "u1"}, 1, DType::int64},
    {"bool", {"b1"}, 1, DType::int64},
    {"uint16", {"u16", "u2"}, 2, DType::bf16, true},
    {"int16", {"i16", "i2"}, 2, DType::bf16, true},
    {"void16", {"v2"}, 2, DType::bf16, true},
}};

const ElementType* find_type(std::string_view name) {
  return first_where(kTypes, [&](const ElementType& type) {
    return !name.empty() && (type.name == name || contains(type.aliases, name));
  });
}

// Spreads the narrow integers at the front of `bytes` over all of it, as int64.
void widen(std::span<std::byte> bytes, const ElementType& type) {
  for (std::size_t i = bytes.size() / 8; i-- > 0;) {
    int64_t value = 0;
    std::memcpy(&value, &bytes[i * type.bytes], type.bytes);
    if (type.name == "int8" && value > 127) value -= 256;
    std::memcpy(&bytes[i * 8], &value, 8);
  }
}

Tensor load(const Encoding& encoding, const Source& source) {
  const ElementType* type = find_type(encoding.type);
  if (type == nullptr) {
    throw InputError(fmt::format("its type is {}", encoding.type), "no operator takes that type.",
                     "convert it to float32 before saving.");
  }
  Tensor tensor(type->loaded, encoding.shape);
  const std::span<std::byte> bytes = tensor.bytes().first(source.size());
  source.read(0, bytes);
  for (std::size_t at = 0; encoding.big_endian && at < bytes.size(); at += type->bytes) {
    std::ranges::reverse(bytes.subspan(at, type->bytes));
  }
  if (type->bytes < size_of(type->loaded)) widen(tensor.bytes(), *type);
  if (!encoding.fortran_order) return tensor;
  Shape strides =
      dense_strides({encoding.shape.rbegin(), encoding.shape.rend()});  // the first axis varies fastest
  Tensor row_major(type->loaded, encoding.shape);
  gather(bytes.data(), {strides.rbegin(), strides.rend()}, row_major);
  return row_major;
}

}  // namespace

std::string join_names(std::string_view outer, std::string_view inner) {
  return fmt::format("{}{}{}", outer, outer.empty() || inner.empty() ? "" : ".", inner);
}

void Dump::add(const std::string& prefix, const Dump& part) {
  const auto add_all = [&](auto& into, const auto& from) {
    for (const auto& [inner, item] : from) {
      std::string name = join_names(prefix, inner);
      while (!into.try_emplace(name, item).second) name.insert(0, "other.");
    }
  };
  add_all(tensors, part.tensors);
  add_all(values, part.values);
  append(notes, part.notes);
  append(files, part.files);
  case_file = case_file || part.case_file;
}

std::string standard_type(std::string_view name) {
  const ElementType* type = find_type(lowered(leaf_of(name)));  // "torch.float32" is nested too
  return std::string(type != nullptr ? type->name : name);
}

bool is_readable(std::string_view type) { return find_type(type) != nullptr; }

uint64_t stored_bytes(const Encoding& encoding) {
  uint64_t extent = 1;  // with empty axes left out, so that no partial product can overflow either
  bool fits = encoding.shape.size() <= kLargestRank;
  for (const int64_t size : encoding.shape) {
    fits = fits && size >= 0 && !__builtin_mul_overflow(extent, std::max<uint64_t>(size, 1), &extent);
  }
  const bool empty = contains(encoding.shape, 0);
  if (!fits || extent > (empty ? kLargestEmptyExtent : kLargestExtent)) {
    throw InputError(fmt::format("the shape is {:.120}", to_string(encoding.shape)),
                     "no tensor is that large, so the file is damaged.", "save it again.");
  }
  const ElementType* type = find_type(encoding.type);
  return type == nullptr || empty ? 0 : extent * type->bytes;
}

StoredTensor stored_tensor(const Encoding& encoding, const Source& bytes) {
  const ElementType* type = find_type(encoding.type);
  const uint64_t needed = stored_bytes(encoding);
  if (type != nullptr && needed != bytes.size()) {
    throw InputError(fmt::format("{} {} takes {} bytes, but {} are stored", encoding.type,
                                 to_string(encoding.shape), needed, bytes.size()),
                     "the data is truncated, or its type or shape is stated wrongly.",
                     "check the type and shape, or save the file again.");
  }
  const bool guessed = type != nullptr && type->guessed;
  return {.type = encoding.type,
          .shape = encoding.shape,
          .guess = guessed ? fmt::format("stored as {}, read as the bits of bf16", encoding.type) : "",
          .load = [encoding, bytes] { return load(encoding, bytes); }};
}

}  // namespace fla_verify
