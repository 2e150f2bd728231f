#include "verify/formats/files/dump.h"

#include <algorithm>
#include <array>
#include <set>

#include "reference/tensor/error.h"
#include "verify/formats/files/readers.h"
#include "verify/formats/files/safetensors.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

namespace fs = std::filesystem;

constexpr int kDeepestArchive = 2;  // an .npz inside a .zip
constexpr uint64_t kLongestJson = 1 << 28;
constexpr std::array<std::string_view, 10> kExtensions = {
    ".safetensors", ".st", ".npy", ".npz", ".pt", ".pth", ".zip", ".json", ".jsonl", ".jsonc"};

using Open = std::function<std::optional<Source>(const fs::path& relative)>;

std::string extension_of(const fs::path& path) { return lowered(path.extension().string()); }

// A file with such a name must be readable. Any other in a folder is read if its content allows.
bool has_dump_extension(const fs::path& path) { return contains(kExtensions, extension_of(path)); }

InputError unknown_kind(const std::string& head, const std::string& name) {
  if (head.empty())
    return {"the file is empty", "nothing was written to it.", "save it again, and let that finish."};
  if (head.starts_with("version https://git-lfs")) {
    return {"this is a Git LFS pointer", "the data itself was not downloaded.", "run `git lfs pull`."};
  }
  if (head.starts_with("\x1f\x8b")) return {"this is a gzip file", "it is not unpacked.", "unpack it first."};
  if (extension_of(name) == ".safetensors") {
    return {"this is not a safetensors file",
            "it is truncated, or does not start with a length and a JSON header.",
            "write it with safetensors' save_file, and let that finish."};
  }
  return {"the file's format is not known", "it is not safetensors, .npy, .npz, a torch.save file or JSON.",
          "for raw binary, name the JSON description of it: see docs/file-formats.md."};
}

std::string head_of(const Source& source) { return source.text(0, std::min<uint64_t>(source.size(), 32)); }

// Lists the files of one folder or archive, whose own name for errors is `root`.
class Lister {
 public:
  Lister(fs::path root, Open open, const PickleReader& unpickle, int depth = 0)
      : root_(std::move(root)), open_(std::move(open)), unpickle_(unpickle), depth_(depth) {}

  Listing list_one(const std::string& name, const Source& source) && {
    add(name, source, /*required=*/true);
    return std::move(listing_);
  }

  // Raw binary could look like any format, so the descriptions are read before the files of other extensions.
  Listing list_mixed(const Sources& files) && {
    for (const auto& [name, source] : files) {
      if (has_dump_extension(name)) add(name, source, /*required=*/true);
    }
    for (const auto& [name, source] : files) {
      if (!has_dump_extension(name) && !described_.contains(name)) add(name, source, /*required=*/false);
    }
    return std::move(listing_);
  }

 private:
  std::string label(const std::string& name) const { return (root_ / name).string(); }

  void add(const std::string& name, const Source& source, bool required) try {
    std::optional<Dump> dump = list_by_content(source, name);
    if (!dump && required) throw unknown_kind(head_of(source), name);
    if (!dump && !is_document(name, source)) listing_.passed_over.push_back(label(name));
    if (!dump) return;
    const bool used = !dump->tensors.empty() || !dump->values.empty();  // one of our reports is not
    if (used && !source.path().empty()) dump->files.push_back(source.path());
    listing_.files[name] = std::move(*dump);
  } catch (const InputError& error) {
    throw error.within(label(name));
  }

  // Extensions lie. A safetensors length can look like anything, so that test is first.
  std::optional<Dump> list_by_content(const Source& source, const std::string& name) {
    const std::string head = head_of(source);
    const bool npy = head.starts_with("\x93NUMPY");
    if (extension_of(name).starts_with(".json")) return list_json(source, name);
    if (head.size() > 8 && head[8] == '{' && head[7] == '\0' && !npy) return list_safetensors(source);
    if (std::optional<Dump> array = npy ? list_npy(source, dotted_stem(name)) : std::nullopt) return array;
    if (npy || (head.size() > 2 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5))
      return unpickle_(source);
    if (!head.starts_with("PK\3\4") && !head.starts_with("PK\5\6")) return std::nullopt;
    const Sources members = list_zip(source);
    const auto is_torchs = [](const auto& member) { return member.first.ends_with("/data.pkl"); };
    return std::ranges::any_of(members, is_torchs) ? unpickle_(source) : list_archive(members, name);
  }

  Dump list_json(const Source& source, const fs::path& name) {
    if (source.size() > kLongestJson) {
      throw InputError("the JSON file is larger than 256 MiB", "JSON holds options here, not tensors.",
                       "move it out of the dump.");
    }
    std::vector<fs::path> described;
    const auto open_beside = [&](const std::string& path) {
      const fs::path relative = (name.parent_path() / path).lexically_normal();
      described_.insert(relative.generic_string());
      std::optional<Source> file = open_(relative);
      if (file && !file->path().empty()) described.push_back(file->path());
      return file;
    };
    Dump dump = list_description(decode_text(source.text(0, source.size())), name.stem().string(),
                                 extension_of(name) == ".jsonl", open_beside);
    dump.files = std::move(described);
    return dump;
  }

  Dump list_archive(const Sources& members, const std::string& name) {
    if (depth_ == kDeepestArchive) {
      throw InputError("archives are nested too deeply", "two levels are read.",
                       "unpack it, and name the folder.");
    }
    Sources listed = members;
    std::erase_if(listed, [](const auto& member) { return is_ignored(member.first); });
    const Open open = [&](const fs::path& relative) {
      const auto found = members.find(relative.generic_string());
      return found == members.end() ? std::nullopt : std::optional(found->second);
    };
    const Listing inner = Lister("", open, unpickle_, depth_ + 1).list_mixed(listed);
    for (const std::string& member : inner.passed_over)
      listing_.passed_over.push_back(label(name) + "/" + member);
    return merge_files(inner.files);
  }

  fs::path root_;
  Open open_;
  const PickleReader& unpickle_;
  int depth_;

  Listing listing_;
  std::set<std::string> described_;  // the raw files that a description names
};

Source open_file(const fs::path& path) try { return Source::of_file(path); } catch (const InputError& error) {
  throw error.within(path.string());
}

}  // namespace

Listing list_dump_files(const fs::path& path, const PickleReader& unpickle) {
  std::error_code ignored;
  const bool folder = fs::is_directory(path, ignored);
  const fs::path root = folder ? path : path.parent_path();
  const Open open = [&](const fs::path& relative) {
    return fs::exists(root / relative, ignored) ? std::optional(open_file(root / relative)) : std::nullopt;
  };
  if (!folder) return Lister(root, open, unpickle).list_one(path.filename(), open_file(path));

  Sources files;
  std::vector<std::string> unopened;  // broken links, pipes, and files that may not be read
  for (const fs::path& relative : paths_below(root)) {
    try {
      files.emplace(relative.generic_string(), open_file(root / relative));
    } catch (const InputError&) {
      if (has_dump_extension(relative)) throw;
      unopened.push_back(root / relative);
    }
  }
  Listing listing = Lister(root, open, unpickle).list_mixed(files);
  append(listing.passed_over, unopened);
  return listing;
}

Dump list_dump(const Source& source, const std::string& name, const PickleReader& unpickle) {
  const Open nothing = [](const fs::path&) { return std::nullopt; };
  return merge_files(Lister("", nothing, unpickle).list_one(name, source).files);
}

std::string dotted_stem(const std::string& relative) {
  std::string stem = fs::path(relative).replace_extension().generic_string();
  std::ranges::replace(stem, '/', '.');
  return stem;
}

Dump merge_files(const DumpFiles& files) {
  Dump merged;
  for (const auto& [name, dump] : files) {
    const bool bare = dump.tensors.contains("") || dump.values.contains("");
    merged.add(files.size() == 1 && !bare ? "" : dotted_stem(name), dump);
  }
  return merged;
}

}  // namespace fla_verify
