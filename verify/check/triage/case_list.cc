#include "verify/check/triage/case_list.h"

#include <dirent.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <cctype>
#include <memory>
#include <set>
#include <span>

#include "reference/tensor/error.h"
#include "verify/cases/keys.h"
#include "verify/cases/random.h"
#include "verify/formats/files/io.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr std::string_view kArrow = "->", kUnless = "unless", kDefault = "default";

// "lengths=default T=65": the keys that turn one case into another.
std::string changes(const Case& from, const Case& to) {
  std::vector<std::string> words;
  for (const CaseKey& key : case_keys(from.op())) {
    const std::string value = to.text(key.name);
    const bool repacked = key.name == "T" && from.packed() != to.packed();
    const bool same = from.text(key.name) == value && from.is_default(key.name) == to.is_default(key.name);
    if (!repacked && (same || (from.is_default(key.name) && to.is_default(key.name)))) continue;
    words.push_back(fmt::format("{}={}", key.name, value.empty() ? kDefault : value));
  }
  return joined(words, " ");
}

Case with_changes(const Case& listed, std::span<const std::string> words) {
  const std::string example = "write it as in '-> dg unless T=64'.";
  Case c = Case::parse(listed.line());
  std::set<std::string> given;
  for (const std::string& word : words) {
    const std::vector<std::string> parts = split(word, '=');
    if (parts.size() != 2 || parts[1].empty())
      throw InputError(fmt::format("'{}' is not KEY=VALUE.", word), "such pairs follow 'unless'.", example);
    if (!given.insert(parts[0]).second) {
      throw InputError(fmt::format("one 'unless' gives {} twice.", parts[0]), "each names one case.",
                       "put another 'unless' between them.");
    }
    c.set(parts[0], parts[1] == kDefault ? "" : parts[1]);
  }
  c.validate();
  if (c == listed)
    throw InputError("an 'unless' changes nothing.", "it must name a case that passes.", example);
  return c;
}

// A comma joins words, as in a list of lengths, but not to an 'unless'.
std::vector<std::string> words_of_record(std::string_view text) {
  const std::string suffix = fmt::format(",{}", kUnless);
  std::vector<std::string> words;
  for (const std::string& word : words_of(text)) {
    const bool parts = word.ends_with(suffix);
    words.push_back(parts ? word.substr(0, word.size() - suffix.size()) : word);
    if (parts) words.emplace_back(kUnless);
  }
  return words;
}

// Returns the text without its brackets.
std::string read_extents(std::string text, ErrorExtents& extents) {
  for (size_t open = text.find('['); open != std::string::npos; open = text.find('[')) {
    const size_t close = text.find(']', open);
    if (close == std::string::npos) {
      throw InputError("a record has '[' and no ']'.", "brackets hold the extent of one result.",
                       "write it as in 'o[error=2%,token>=64]'.");
    }
    const std::vector<std::string> before = words_of(text.substr(0, open));
    extents[before.empty() ? "" : split(before.back(), ',').back()] =
        ErrorExtent::parse(text.substr(open + 1, close - open - 1));
    text.replace(open, close + 1 - open, 1, ' ');
  }
  return text;
}

void read_record(std::string_view text, Entry& entry) {
  const Case& listed = entry.cases.back();
  const std::vector<std::string> words = words_of_record(read_extents(std::string(text), entry.extents));
  auto end = std::ranges::find(words, kUnless);
  entry.symptom = Symptom::parse(fmt::format("{}", fmt::join(words.begin(), end, " ")), listed.op());
  for (const auto& [name, extent] : entry.extents) {
    if (entry.symptom->tensors().marks.contains(name)) continue;
    throw InputError(fmt::format("a record has brackets after '{}'.", name), "only a result has an extent.",
                     "write it as in 'o[error=2%,token>=64]'.");
  }
  while (end != words.end()) {
    const auto begin = end + 1;
    end = std::find(begin, words.end(), kUnless);
    entry.spared.push_back(with_changes(listed, {begin, end}));
  }
}

}  // namespace

std::string Entry::line() const { return joined(mapped(cases, &Case::line), " ; "); }

std::string Entry::text() const {
  if (!symptom) return line();
  std::string text = fmt::format("{} {}", line(), kArrow);
  for (const std::string& mark : symptom->marks) {
    const std::string extent = extents.contains(mark) ? extents.at(mark).text() : "";
    text += extent.empty() ? " " + mark : fmt::format(" {}[{}]", mark, extent);
  }
  for (const Case& c : spared) text += fmt::format(" {} {}", kUnless, changes(cases.back(), c));
  return text;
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
      if (arrow != std::string::npos) read_record(text.substr(arrow + kArrow.size()), entry);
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
  const std::unique_ptr<DIR, int (*)(DIR*)> lock(opendir(folder.c_str()), closedir);
  if (lock) flock(dirfd(lock.get()), LOCK_EX);  // so that two runs do not lose each other's lines
  std::string text = "# Failures that fla-verify fuzz replays first. Delete a line to forget it.\n";
  std::vector<std::string> present;
  if (std::filesystem::exists(path)) {
    text = read_text(path);
    if (!text.empty() && !text.ends_with('\n')) text += '\n';
    present = mapped(read_case_list(path), &Entry::line);
  }
  for (const std::string& line : lines) {
    if (!contains(present, line)) text += present.emplace_back(line) + '\n';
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
