#include "verify/formats/files/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "reference/tensor/error.h"
#include "verify/formats/files/json.h"

namespace fla_verify {
namespace {

constexpr uint64_t kLongestHeader = 100'000'000;  // the format's own limit
const std::map<DType, const char*> kTypeCodes = {
    {DType::fp64, "F64"},  {DType::fp32, "F32"},  {DType::fp16, "F16"},         {DType::bf16, "BF16"},
    {DType::int32, "I32"}, {DType::int64, "I64"}, {DType::fp8_e4m3, "F8_E4M3"}, {DType::fp8_e5m2, "F8_E5M2"}};
constexpr const char* kMetadataKey = "__metadata__";

InputError damaged(const std::string& problem) {
  return {problem, "the safetensors header is damaged.", "save or copy the file again."};
}

Json read_header(const Source& source) {
  if (source.size() < 9 || source.text(8, 1) != "{") {
    throw InputError(source.size() == 0 ? "the file is empty" : "this is not a safetensors file",
                     "it does not start with a length and a JSON header.",
                     "write it with safetensors' save_file, and let that finish.");
  }
  const uint64_t length = source.little_endian(0, 8);
  source.require(8, length);
  if (length > kLongestHeader) throw damaged(fmt::format("the header claims {} bytes", length));
  try {
    return parse_json(source.text(8, length));
  } catch (const InputError& error) {
    throw InputError("the safetensors header is not valid JSON", error.cause(),
                     "save or copy the file again.");
  }
}

using Range = std::array<int64_t, 2>;

Range range_of(const Json& entry) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry.contains("shape") ||
      !entry.contains("data_offsets")) {
    throw damaged("it lacks a dtype, a shape or data_offsets");
  }
  const Json& offsets = entry["data_offsets"];
  const bool pair = offsets.is_array() && offsets.size() == 2 && offsets[0].is_number_unsigned() &&
                    offsets[1].is_number_unsigned();
  const Range range = pair ? offsets.get<Range>() : Range{-1, -1};
  if (range[0] < 0 || range[1] < range[0])
    throw damaged(fmt::format("data_offsets is {:.80}", to_text(offsets)));
  return range;
}

// Tensors that overlapped could claim far more memory than the file has bytes.
void require_disjoint(std::vector<Range> ranges) {
  std::erase_if(ranges, [](const Range& range) { return range[0] == range[1]; });
  std::ranges::sort(ranges);
  const auto overlap = [](const Range& a, const Range& b) { return a[1] > b[0]; };
  if (std::ranges::adjacent_find(ranges, overlap) != ranges.end()) throw damaged("two tensors share bytes");
}

}  // namespace

Dump list_safetensors(const Source& source) {
  const Json header = read_header(source);
  const uint64_t start = 8 + source.little_endian(0, 8);
  Dump dump;
  std::vector<Range> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) {
      if (!entry.is_object() && !entry.is_null()) throw damaged("the metadata is not a map");
      for (const auto& [key, value] : entry.items()) dump.values[key] = scalar_text(value);
      continue;
    }
    try {
      const Range range = ranges.emplace_back(range_of(entry));
      const Encoding encoding = {standard_type(scalar_text(entry["dtype"])), parse_shape(entry["shape"])};
      dump.tensors[name] = stored_tensor(encoding, source.part(start + range[0], range[1] - range[0]));
    } catch (const InputError& error) {
      throw error.within(fmt::format("tensor '{}'", name));
    }
  }
  require_disjoint(std::move(ranges));
  dump.case_file = dump.values.contains("op");
  return dump;
}

TensorFile read_safetensors(const std::filesystem::path& path) try {
  const Dump dump = list_safetensors(Source::of_file(path));
  TensorFile contents = {.metadata = dump.values};
  for (const auto& [name, stored] : dump.tensors) contents.tensors[name] = stored.load();
  return contents;
} catch (const InputError& error) {
  throw error.within(path.string());
}

std::optional<Metadata> read_metadata(const std::filesystem::path& path) try {
  return list_safetensors(Source::of_file(path)).values;
} catch (const InputError&) {
  return std::nullopt;
}

void write_safetensors(const std::filesystem::path& path, const TensorFile& contents) {
  // The widest types go first, which aligns every tensor for readers that map the file.
  std::multimap<std::size_t, std::pair<std::string, Tensor>, std::greater<>> order;
  for (const auto& entry : contents.tensors) order.emplace(size_of(entry.second.dtype()), entry);

  Json header = Json::object();
  for (const auto& [key, value] : contents.metadata) header[kMetadataKey][key] = value;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : std::views::values(order)) {
    const uint64_t end = offset + tensor.bytes().size();
    header[name] = {
        {"dtype", kTypeCodes.at(tensor.dtype())}, {"shape", tensor.shape()}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = to_text(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');

  AtomicFile file(path);
  const uint64_t length = text.size();
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(text);
  for (const auto& [name, tensor] : std::views::values(order)) file.write(tensor.bytes());
  file.commit();
}

}  // namespace fla_verify
