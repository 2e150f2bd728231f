#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/formats/files/json.h"
#include "verify/formats/files/readers.h"

// NumPy's .npy format: a magic string, a version, a header that is a Python dict, then the elements.
namespace fla_verify {
namespace {

constexpr uint64_t kLongestNpyHeader = 1 << 16, kLongestString = 1 << 12;

InputError damaged() {
  return {"the array's header cannot be read", "it is not as NumPy writes it, so the file is damaged.",
          "save it again with numpy.save."};
}

// {'descr': '<f4', 'fortran_order': False, 'shape': (3,), } is JSON but for its spelling.
std::tuple<Json, Json, bool> parse_header(std::string text) try {
  std::ranges::replace(text, '\'', '"');
  std::ranges::replace(text, '(', '[');
  std::ranges::replace(text, ')', ']');
  for (const std::string_view word : {"True", "False"}) {
    if (const std::size_t at = text.find(word); at != std::string::npos) text[at] += 'a' - 'A';
  }
  const Json header = parse_json(text);
  return {header.at("descr"), header.at("shape"), header.at("fortran_order").get<bool>()};
} catch (const std::exception&) {
  throw damaged();
}

// Operator names and options are ASCII, whose characters are the nonzero bytes in any of NumPy's encodings.
std::string ascii_of(const Source& data) {
  std::string text = data.text(0, std::min(data.size(), kLongestString));
  std::erase(text, '\0');
  return text;
}

// numpy.savez(file, cu_seqlens=None) pickles an array whose last item, None, is appended and then put in a
// tuple: the opcodes N, a and t. Knowing that spares such a file the need for Python.
bool is_pickled_none(const Source& data) {
  const uint64_t tail = std::min<uint64_t>(data.size(), 8);
  return data.text(data.size() - tail, tail).find("Nat") != std::string::npos;
}

}  // namespace

std::optional<Dump> list_npy(const Source& source, const std::string& label) {
  const int width = source.little_endian(6, 1) == 1 ? 2 : 4;
  const uint64_t length = source.little_endian(8, width), start = 8 + width + length;
  if (length > kLongestNpyHeader) throw damaged();
  const auto [type_text, sizes, fortran_order] = parse_header(source.text(8 + width, length));
  const Source data = source.part(start, source.size() - start);
  const Shape shape = parse_shape(sizes);

  const std::string descr = scalar_text(type_text);
  const std::string code = descr.substr(std::min(descr.find_first_not_of("<>|="), descr.size()));
  const bool is_text = code.starts_with('U') || code.starts_with('S');
  Dump dump;
  if (is_text && stored_bytes({"uint8", shape}) == 1) {
    dump.values[""] = ascii_of(data);
  } else if (code.starts_with('O')) {
    if (!shape.empty() || !is_pickled_none(data)) return std::nullopt;
    dump.values[""] = "None";
  } else if (is_text || !type_text.is_string()) {
    dump.notes.push_back(fmt::format("'{}' holds records or text, not numbers, and is skipped", label));
  } else {
    // NumPy counts bytes where safetensors counts bits.
    const std::string type = code == "i8"    ? "int64"
                             : code == "u8"  ? "uint64"
                             : code == "f16" ? "float128"
                                             : code;
    dump.tensors[""] =
        stored_tensor({standard_type(type), shape, fortran_order, descr.starts_with('>')}, data);
  }
  return dump;
}

}  // namespace fla_verify
