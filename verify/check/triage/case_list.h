// Files of case lines: lists of known failures, and the fuzzer's memory of what it has found.
//
// One entry a line. Blank lines and `#` comments are ignored. An entry that needs earlier calls has them
// first, separated by `;`. What it fails with may follow, after `->`, with each result's extent in
// brackets, and then after each `unless` the keys of a case that is free of it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "verify/cases/case.h"
#include "verify/check/triage/error_extent.h"

namespace fla_verify {

struct Entry {
  std::vector<Case> cases;  // to be run in order in one worker; the last is the one that fails
  std::string origin;       // "known.txt:3"
  std::optional<Symptom> symptom;
  std::vector<Case> spared;  // neighbours of the last case that the fault does not reach
  ErrorExtents extents;

  std::string line() const;  // its cases
  std::string text() const;  // and its record
};

// Throws InputError, naming the line.
std::vector<Entry> read_case_list(const std::filesystem::path& path);

// Adds the lines that the file lacks, and leaves all that it has. Creates the file and its folder.
void add_to_case_list(const std::filesystem::path& path, const std::vector<std::string>& lines);

// Where the failures of this implementation are remembered, under `folder`.
std::filesystem::path memory_file(const std::filesystem::path& folder, const std::string& implementation);

}  // namespace fla_verify
