#include "verify/execute/installation.h"

#include <dlfcn.h>

#include <cstdlib>

#include "reference/core/operator.h"
#include "verify/execute/implementation.h"

namespace fla_verify {
namespace {

namespace fs = std::filesystem;

fs::path library_folder() {
  static const fs::path folder = [] {  // found once, since the working folder may change
    Dl_info info{};
    std::error_code ignored;
    return dladdr(&operators(), &info) == 0 ? fs::path()
                                            : fs::weakly_canonical(info.dli_fname, ignored).parent_path();
  }();
  return folder.parent_path().filename() == "glibc-hwcaps" ? folder.parent_path().parent_path() : folder;
}

// The libraries may be one level deeper, as in lib/x86_64-linux-gnu.
fs::path prefix() {
  const fs::path parent = library_folder().parent_path();
  return parent.filename() == "lib" && !fs::exists(parent / "bin/fla-verify") ? parent.parent_path() : parent;
}

fs::path python_package_parent() {
  if (fs::exists(prefix() / "__init__.py")) return prefix().parent_path();
  if (fs::exists(prefix() / "python/fla_verify/__init__.py")) return prefix() / "python";
  return {};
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

std::string python_program() {
  const char* chosen = std::getenv("FLA_VERIFY_PYTHON");
  return chosen != nullptr && *chosen != '\0' ? chosen : "python3";
}

// The package beside this program comes first, so that both ends are the same build.
std::vector<std::string> python_worker() {
  constexpr const char* kProgram = R"(import sys
sys.path.insert(0, sys.argv.pop())
try:
    import fla_verify._worker as worker
except ImportError as error:
    sys.exit(f'{sys.executable} cannot import fla_verify: {error}. Name another Python in FLA_VERIFY_PYTHON.')
del sys.path[0]
worker.main())";
  return {python_program(), "-u", "-c", kProgram, python_package_parent()};
}

// The working folder leaves the module path first, since it may be a dump's. The package's own start-up is
// bypassed, so that a script runs in a Python for which the compiled part was not built.
std::vector<std::string> python_script(const std::string& module) {
  constexpr const char* kProgram = R"(import sys
sys.path[:] = filter(None, sys.path)
import runpy
sys.modules['fla_verify'] = package = type(sys)('fla_verify')
package.__path__ = [sys.argv.pop(1)]
runpy.run_module(sys.argv.pop(1), run_name='__main__'))";
  return {python_program(), "-c", kProgram, python_package_parent() / "fla_verify", "fla_verify." + module};
}

}  // namespace fla_verify
