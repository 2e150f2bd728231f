#include "tools/cli/pickles.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <memory>

#include "reference/tensor/error.h"
#include "verify/execute/installation.h"
#include "verify/formats/files/safetensors.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

namespace fs = std::filesystem;

// The working folder leaves the module path first, since it may be the dump's. The package's own start-up
// is bypassed: converting needs none of it.
constexpr const char* kProgram = R"(import sys
sys.path[:] = filter(None, sys.path)
sys.modules['fla_verify'] = package = type(sys)('fla_verify')
package.__path__ = [sys.argv[1]]
from fla_verify._pickles import convert_folder
convert_folder(sys.argv[2]))";

constexpr const char* kOtherFormats =
    "or save the tensors as safetensors, or with numpy.savez(file, **tensors).";

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::error_code ignored;
    std::string pattern = fs::temp_directory_path(ignored) / "fla-verify-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) {
      throw InputError("no temporary folder can be made.", std::generic_category().message(errno) + ".",
                       "set TMPDIR to a folder with room for a copy of the dump.");
    }
    path_ = pattern;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const fs::path& path() const { return path_; }
  fs::path file(int index, std::string_view extension) const {
    return path_ / fmt::format("{}.{}", index, extension);
  }

 private:
  fs::path path_;
};

void convert(const fs::path& folder) {
  const char* chosen = std::getenv("FLA_VERIFY_PYTHON");
  std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  std::string flag = "-c", program = kProgram, package = python_package_parent() / "fla_verify",
              where = folder;
  char* const arguments[] = {python.data(),  flag.data(),  program.data(),
                             package.data(), where.data(), nullptr};
  const fs::path log = folder / "log";

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, python.c_str(), &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  while (error == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (error == 0 && status == 0) return;

  const std::vector<std::string> lines =
      error == 0 ? split_lines(read_text(log)) : std::vector<std::string>();
  const std::string cause = error != 0      ? std::generic_category().message(error)
                            : lines.empty() ? "it was killed"
                                            : lines.back();
  throw InputError(
      fmt::format("pickles and torch.save files are read by Python, and '{}' could not do that.", python),
      cause + ".",
      fmt::format("put a python3 with NumPy on the PATH, or name it in FLA_VERIFY_PYTHON; {}",
                  kOtherFormats));
}

Dump converted(const std::shared_ptr<const TemporaryFolder>& folder, int index) {
  if (const fs::path error = folder->file(index, "error"); fs::exists(error)) {
    throw InputError("the pickle cannot be read.", read_text(error) + ".",
                     fmt::format("save a dict of tensors again, and let that finish; {}", kOtherFormats));
  }
  const Source file = Source::of_file(folder->file(index, "safetensors"));
  Dump dump = list_safetensors(
      {file.size(), [folder, file](uint64_t at, std::span<std::byte> into) { file.read(at, into); }});
  dump.case_file = false;
  dump.notes = split_lines(read_text(folder->file(index, "notes")));
  return dump;
}

}  // namespace

std::map<std::string, Dump> list_pickles(const Sources& files) {
  const auto folder = std::make_shared<const TemporaryFolder>();
  int index = 0;
  for (const auto& [name, source] : files) {
    const fs::path path = folder->file(index++, "pickle");
    if (source.path().empty()) write_file(path, source);
    if (!source.path().empty()) fs::create_symlink(fs::absolute(source.path()), path);
  }
  try {
    convert(folder->path());
  } catch (const InputError& error) {
    throw error.within(files.begin()->first);
  }

  std::map<std::string, Dump> dumps;
  for (const auto& [name, source] : files) {
    try {
      dumps[name] = converted(folder, static_cast<int>(dumps.size()));
    } catch (const InputError& error) {
      throw error.within(name);
    }
  }
  return dumps;
}

}  // namespace fla_verify::cli
