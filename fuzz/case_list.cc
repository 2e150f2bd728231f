#include "fuzz/case_list.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <memory>

#include "reference/core/error.h"
#include "verify/cases/random.h"
#include "verify/cases/text.h"
#include "verify/files/io.h"
#include "verify/report/text.h"

namespace fla_verify {
namespace {

constexpr std::string_view kArrow = "->";

// Keeps other runs out of a folder, so that two of them do not lose each other's lines.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder)
      : descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor_ >= 0) flock(descriptor_, LOCK_EX);
  }
  ~FolderLock() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  int descriptor_;
};

}  // namespace

std::string Entry::line() const {
  std::string line;
  for (const Case& c : cases) line += (line.empty() ? "" : " ; ") + c.line();
  return line;
}

std::string Entry::text() const {
  return symptom ? fmt::format("{} {} {}", line(), kArrow, symptom->text()) : line();
}

std::vector<Entry> read_case_list(const std::filesystem::path& path) {
  std::vector<Entry> entries;
  int number = 0;
  for (const std::string& line : split_lines(read_text(path))) {
    Entry entry{{}, fmt::format("{}:{}", path.string(), ++number)};
    const std::string text = line.substr(0, line.find('#'));
    const size_t arrow = text.find(kArrow);
    try {
      for (const std::string& part : split(text.substr(0, arrow), ';')) {
        if (!words_of(part).empty()) entry.cases.push_back(Case::parse(part));
      }
      if (arrow != std::string::npos && entry.cases.empty()) {
        throw InputError("no case comes before '->'.", "an entry takes one line.",
                         "write it as in 'kda T=65 -> dk dv'.");
      }
      if (arrow != std::string::npos)
        entry.symptom = Symptom::parse(text.substr(arrow + kArrow.size()), entry.cases.back().op());
    } catch (const InputError& error) {
      throw error.within(entry.origin);
    }
    if (!entry.cases.empty()) entries.push_back(std::move(entry));
  }
  return entries;
}

void add_to_case_list(const std::filesystem::path& path, const std::vector<std::string>& lines) {
  if (lines.empty()) return;
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  make_folder(folder);
  const FolderLock lock(folder);
  std::string text = "# Failures that fla-verify fuzz replays first. Delete a line to forget it.\n";
  std::vector<std::string> present;
  if (std::filesystem::exists(path)) {
    text = read_text(path);
    if (!text.empty() && !text.ends_with('\n')) text += '\n';
    for (const Entry& entry : read_case_list(path)) present.push_back(entry.line());
  }
  for (const std::string& line : lines) {
    if (std::ranges::count(present, line) == 0) text += present.emplace_back(line) + '\n';
  }
  write_file(path, text);
}

std::filesystem::path memory_file(const std::filesystem::path& folder, const std::string& implementation) {
  constexpr size_t kLongestName = 60;
  std::string name =
      implementation.substr(implementation.size() - std::min(implementation.size(), kLongestName));
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  name.erase(0, name.find_first_not_of('-'));
  return folder / fmt::format("{}-{:04x}.txt", name, RandomKey(0).at(implementation).bits() & 0xffff);
}

}  // namespace fla_verify
