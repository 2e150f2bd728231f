// The safetensors format: the header's length in 8 bytes, a JSON header, then the elements.
#pragma once

#include <filesystem>
#include <optional>

#include "reference/tensor/tensor.h"
#include "verify/formats/files/io.h"
#include "verify/formats/files/stored.h"

namespace fla_verify {

struct TensorFile {
  Tensors tensors;
  Metadata metadata;
};

// These throw InputError.
TensorFile read_safetensors(const std::filesystem::path& path);
Dump list_safetensors(const Source& source);  // reads the header alone
void write_safetensors(const std::filesystem::path& path, const TensorFile& contents);

// Nothing unless it is a sound safetensors file.
std::optional<Metadata> read_metadata(const std::filesystem::path& path);

}  // namespace fla_verify
