// Tensors as files hold them. A reader lists what a file holds; elements are loaded only when asked for, so
// the weights that lie beside a step's activations cost nothing.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "reference/tensor/tensor.h"
#include "verify/formats/files/io.h"

namespace fla_verify {

using Metadata = std::map<std::string, std::string, std::less<>>;

struct StoredTensor {
  std::string type;  // NumPy's name for it, or "bfloat16"
  Shape shape;
  std::string guess;             // what loading assumes, if anything
  std::function<Tensor()> load;  // throws InputError for a type that no kernel takes
};

// What a file or a folder holds. The names of nested things are joined by dots: "kwargs.q", "args.0".
struct Dump {
  std::map<std::string, StoredTensor, std::less<>> tensors;
  Metadata values;  // scalars, strings and lists of numbers, as text
  std::vector<std::string> notes;
  bool case_file = false;  // it names its operator as a case file does, so its axes are taken as they are
  std::vector<std::filesystem::path> files;  // on disk, that all this comes from

  // Adds everything of `part`, under `prefix`. A name that is taken gets a further prefix, so nothing is
  // lost.
  void add(const std::string& prefix, const Dump& part);
};

std::string join_names(std::string_view outer, std::string_view inner);  // either may be empty

// How an array's elements lie in its bytes.
struct Encoding {
  std::string type;
  Shape shape;
  bool fortran_order = false;
  bool big_endian = false;
};

// The standard name of an element type that is spelled as safetensors, NumPy or torch do: "BF16", "f4",
// "torch.half". Any other name comes back as it is.
std::string standard_type(std::string_view name);

bool is_readable(std::string_view type);

// Zero for a type of unknown size. Throws InputError if the size overflows.
uint64_t stored_bytes(const Encoding& encoding);

// Throws InputError unless `bytes` has exactly the array's size. Other integers are widened to int64, and
// 16-bit integers are taken for the bits of bf16, since NumPy has no such type.
StoredTensor stored_tensor(const Encoding& encoding, const Source& bytes);

}  // namespace fla_verify
