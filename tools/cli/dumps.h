// What the commands that read dumps share. All of these throw InputError.
#pragma once

#include "tools/cli/shared_flags.h"
#include "verify/formats/files/collection.h"

namespace fla_verify::cli {

// The files, described by `help`, and --op, --set, --map, --precision, --convention and --forward-only.
Flags dump_flags(const std::string& help);

// At the first pickle it starts fla_verify/_pickles.py, which lives as long as the dumps do.
PickleReader pickle_reader();

BindSettings bind_settings(const Arguments& arguments);
Collection find_calls(const Arguments& arguments);
FoundCall find_one_call(const Arguments& arguments);

// The command that reads this call again in the same way, quoted for a shell.
std::string replay_command(const Arguments& arguments, const FoundCall& call, const Words& more = {});

// Binds a call and checks it, with its name on any InputError. Its inputs must lie in the domain.
CaseFile read_call(const FoundCall& call, const BindSettings& settings);

// The paths of these calls and every file that they were read from, for Output::check.
std::vector<std::filesystem::path> paths_of(const std::vector<FoundCall>& calls);

}  // namespace fla_verify::cli
