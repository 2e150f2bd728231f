// Where the rest of fla-verify is, found from the loaded libfla_reference.so. A build tree, an installation
// and a Python wheel all have bin/ beside lib/.
#pragma once

#include <filesystem>
#include <string_view>

namespace fla_verify {

// The path that this file of lib/ has, if it was built.
std::filesystem::path installed_library(std::string_view name);

// Throws Unavailable if it is missing.
std::filesystem::path installed_program();

// The folder that holds the Python package fla_verify, or an empty path.
std::filesystem::path python_package_parent();

}  // namespace fla_verify
