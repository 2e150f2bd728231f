// A case file: one safetensors file with an operator's inputs, cotangents and any results, under the names
// of its description. Its metadata holds `op`, the options, and perhaps `precision`. See
// docs/file-formats.md.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "reference/core/call.h"
#include "verify/formats/conventions/convention.h"
#include "verify/formats/files/safetensors.h"

namespace fla_verify {

// A file without this key is taken for version 1. Not "format", which torch's own files set to "pt".
inline constexpr const char* kVersionKey = "fla_verify_format";

inline constexpr const char* kCaseKey = "case";         // the line that `export` made it from
inline constexpr const char* kSourceKey = "source";     // what gave its results
inline constexpr const char* kCutFromKey = "cut_from";  // the dump that `diagnose --cut` took it from

// The tensors of a file are spelled in this convention. A CaseFile in memory is in the operators' own form.
inline constexpr const char* kConventionKey = "convention";
inline Convention convention_of(const Metadata& metadata) {
  return metadata.contains(kConventionKey) ? Convention::parse(metadata.at(kConventionKey)) : Convention();
}

struct CaseFile {
  Call call;
  Tensors results;                     // any of call.results(), with their shapes
  std::optional<Precision> precision;  // if it is declared
  Metadata metadata;                   // every other key, such as `source`
  std::vector<std::string> notes;      // what reading guessed or left out; never written

  Precision allowed_precision() const { return precision.value_or(call.default_precision()); }
};

// These throw InputError.
CaseFile read_case_file(const std::filesystem::path& path);
void write_case_file(const std::filesystem::path& path, const CaseFile& file);

// Whether the two would be written with the same operator, inputs, cotangents, options and convention.
bool is_written_alike(const CaseFile& a, const CaseFile& b);

// Splits tensors and metadata that already have a case file's names.
CaseFile assemble_case(const TensorFile& contents);

// Which part a name plays in an operator, or nothing if it has none.
std::optional<Field::Kind> kind_of(const Operator& op, std::string_view tensor);
bool is_result(const Operator& op, std::string_view tensor);  // an output or a gradient

}  // namespace fla_verify
