// Dumps as people save them: safetensors, .npy, .npz, torch.save files, raw binary with a JSON description,
// and folders or zip archives of these. Nothing in a dump is ever executed.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "verify/formats/files/stored.h"

namespace fla_verify {

// Lists a pickle: a torch.save file, or one of NumPy's arrays of objects.
using PickleReader = std::function<Dump(const Source& file)>;

// Each readable file's dump, by its relative path; a single file is listed by its name. A file that holds
// one bare array gives it the empty name.
using DumpFiles = std::map<std::string, Dump>;

struct Listing {
  DumpFiles files;
  std::vector<std::string> passed_over;  // files that may hold results, but are in no format that is read
};

// These throw InputError. A file is known by its content, whatever its extension.
Listing list_dump_files(const std::filesystem::path& path, const PickleReader& unpickle);
Dump list_dump(const Source& source, const std::string& name, const PickleReader& unpickle);

// The prefix of a file's names among several: "step.inputs" for "step/inputs.npz".
std::string dotted_stem(const std::string& relative);

// One dump of several files, each under its path less the extension: "inputs.q". A single file's names stay
// as they are.
Dump merge_files(const DumpFiles& files);

}  // namespace fla_verify
