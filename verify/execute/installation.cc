#include "verify/execute/installation.h"

#include <dlfcn.h>

#include "reference/core/operator.h"
#include "verify/execute/implementation.h"

namespace fla_verify {
namespace {

namespace fs = std::filesystem;

fs::path find_library_folder() {
  Dl_info info{};
  if (dladdr(&operators(), &info) == 0) return {};
  std::error_code ignored;
  const fs::path folder = fs::weakly_canonical(info.dli_fname, ignored).parent_path();
  return folder.parent_path().filename() == "glibc-hwcaps" ? folder.parent_path().parent_path() : folder;
}

const fs::path& library_folder() {
  static const fs::path folder = find_library_folder();
  return folder;
}

// The libraries may be one level deeper, as in lib/x86_64-linux-gnu.
fs::path prefix() {
  const fs::path parent = library_folder().parent_path();
  return parent.filename() == "lib" && !fs::exists(parent / "bin/fla-verify") ? parent.parent_path() : parent;
}

}  // namespace

fs::path installed_library(std::string_view name) { return library_folder() / name; }

fs::path installed_program() {
  fs::path program = prefix() / "bin/fla-verify";
  if (!fs::exists(program)) {
    throw Unavailable("cannot start a worker: " + program.string() +
                      " is missing; build or install the fla-verify program");
  }
  return program;
}

fs::path python_package_parent() {
  if (fs::exists(prefix() / "__init__.py")) return prefix().parent_path();
  if (fs::exists(prefix() / "python/fla_verify/__init__.py")) return prefix() / "python";
  return {};
}

}  // namespace fla_verify
