#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/formats/files/readers.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kHeadBytes = 1024;
constexpr auto kDocumentExtensions = std::to_array<std::string_view>(
    {".md",   ".rst", ".log", ".err",   ".html", ".xml", ".yaml", ".yml", ".toml", ".ini",   ".cfg",
     ".lock", ".py",  ".pyc", ".ipynb", ".sh",   ".c",   ".cc",   ".cpp", ".h",    ".cu",    ".cuh",
     ".so",   ".o",   ".png", ".jpg",   ".jpeg", ".svg", ".pdf",  ".db",  ".md5",  ".sha256"});

// Text that is more than a table of numbers, and no Git LFS pointer.
bool is_prose(const Source& source) {
  const std::string head = decode_text(source.text(0, std::min(source.size(), kHeadBytes)));
  return head.find('\0') == std::string::npos && !head.starts_with("version https://git-lfs") &&
         (head.empty() || head.find_first_not_of("0123456789+-.eE,;[] \t\r\nnaif") != std::string::npos);
}

// `open` holds the real paths of the folders that lead to this one.
void add_paths(const fs::path& root, const fs::path& relative, std::vector<fs::path>& open,
               std::vector<fs::path>& found) {
  for (const fs::directory_entry& entry : fs::directory_iterator(root / relative)) {
    const fs::path path = relative / entry.path().filename();
    if (is_ignored(path)) continue;
    std::error_code ignored;
    if (!entry.is_directory(ignored)) {
      found.push_back(path);
      continue;
    }
    // A link such as latest -> step_100 leads to a folder that is listed anyway.
    const fs::path real = fs::canonical(entry);
    const bool alias =
        entry.is_symlink() && real.parent_path() == open.back() && !is_ignored(real.filename());
    if (alias || contains(open, real)) continue;
    open.push_back(real);
    add_paths(root, path, open, found);
    open.pop_back();
  }
}

}  // namespace

bool is_ignored(const fs::path& relative) {
  return std::any_of(relative.begin(), relative.end(), [](const fs::path& part) {
    return (part.native().starts_with('.') && part != ".") || part.native().ends_with('~') ||
           part == "__MACOSX";
  });
}

bool is_document(const fs::path& name, const Source& source) {
  const std::string extension = lowered(name.extension().string());
  if (extension.empty() || extension == ".txt" || extension == ".out") return is_prose(source);
  return contains(kDocumentExtensions, extension);
}

std::vector<fs::path> paths_below(const fs::path& folder) try {
  std::vector<fs::path> open = {fs::canonical(folder)}, found;
  add_paths(folder, "", open, found);
  return found;
} catch (const fs::filesystem_error& error) {
  throw InputError(fmt::format("{}: the folder cannot be read", error.path1().string()),
                   error.code().message() + ".", "check that you may read everything in it.");
}

}  // namespace fla_verify
