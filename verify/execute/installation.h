// Where the rest of fla-verify is, found from the loaded libfla_reference.so. A build tree, an installation
// and a Python wheel all have bin/ beside lib/.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

constexpr std::string_view kKernelLibrary = "libfla_verify_cuda.so";
constexpr std::string_view kMutantLibrary = "libfla_verify_mutants.so";
constexpr std::string_view kCudaMutantLibrary = "libfla_verify_cuda_mutants.so";

// The path that this file of lib/ has, if it was built.
std::filesystem::path installed_library(std::string_view name);

// Throws Unavailable if it is missing.
std::filesystem::path installed_program();

// $FLA_VERIFY_PYTHON, else python3.
std::string python_program();

// The commands that start a worker for Python functions, and that run one module of the package as a script.
std::vector<std::string> python_worker();
std::vector<std::string> python_script(const std::string& module);

}  // namespace fla_verify
