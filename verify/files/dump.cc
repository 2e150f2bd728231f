#include "verify/files/dump.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "reference/core/error.h"
#include "verify/files/description.h"
#include "verify/files/names.h"
#include "verify/files/npy.h"
#include "verify/files/safetensors.h"
#include "verify/files/zip.h"

namespace fla_verify {
namespace {

namespace fs = std::filesystem;

constexpr int kDeepestArchive = 2;  // an .npz inside a .zip
constexpr uint64_t kLongestJson = 1 << 28;
constexpr std::array<std::string_view, 10> kExtensions = {
    ".safetensors", ".st", ".npy", ".npz", ".pt", ".pth", ".zip", ".json", ".jsonl", ".jsonc"};

using Open = std::function<std::optional<Source>(const fs::path& relative)>;

std::string extension_of(const fs::path& path) { return lowered(path.extension().string()); }

bool is_hidden(const fs::path& part) {
  return (part.string().starts_with('.') && part != ".") || part == "__MACOSX";
}

bool is_listed(const fs::path& relative) {
  return std::ranges::count(kExtensions, extension_of(relative)) > 0 &&
         std::none_of(relative.begin(), relative.end(), is_hidden);
}

enum class FileKind { safetensors, npy, zip, pickle, json };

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

// By content, since extensions lie. A safetensors length can look like anything, so that test is first.
FileKind kind_of_file(const Source& source, const std::string& name) {
  const std::string head = source.text(0, std::min<uint64_t>(source.size(), 32));
  if (extension_of(name).starts_with(".json")) return FileKind::json;
  if (head.size() > 8 && head[8] == '{' && head[7] == '\0' && !head.starts_with("\x93NUMPY")) {
    return FileKind::safetensors;
  }
  if (head.starts_with("\x93NUMPY")) return FileKind::npy;
  if (head.starts_with("PK\3\4") || head.starts_with("PK\5\6")) return FileKind::zip;
  if (head.size() > 2 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) return FileKind::pickle;
  throw unknown_kind(head, name);
}

bool is_torch_archive(const Sources& members) {
  return std::ranges::any_of(members, [](const auto& member) { return member.first.ends_with("/data.pkl"); });
}

std::string dotted_stem(const std::string& relative) {
  std::string stem = fs::path(relative).replace_extension().generic_string();
  std::ranges::replace(stem, '/', '.');
  return stem;
}

// Lists the files of one folder or archive, whose own name for errors is `root`.
class Lister {
 public:
  Lister(fs::path root, Open open, const TorchReader& torch, int depth = 0)
      : root_(std::move(root)), open_(std::move(open)), torch_(torch), depth_(depth) {}

  DumpFiles list(const Sources& files) {
    DumpFiles dumps;
    Sources pickles;
    for (const auto& [name, source] : files) {
      try {
        std::optional<Dump> dump = list_one(source, name);
        if (dump) dumps[name] = std::move(*dump);
        if (!dump) pickles.emplace(label(name), source);
      } catch (const InputError& error) {
        throw error.within(label(name));
      }
    }
    const auto converted = pickles.empty() ? std::map<std::string, Dump>() : torch_(pickles);
    for (const auto& [name, source] : files) {
      if (!dumps.contains(name)) dumps[name] = converted.at(label(name));
      Dump& dump = dumps[name];
      const bool used = !dump.tensors.empty() || !dump.values.empty();  // one of our reports is not
      if (used && !source.path().empty()) dump.files.push_back(source.path());
    }
    return dumps;
  }

 private:
  std::string label(const std::string& name) const { return (root_ / name).string(); }

  // Nothing for a file that only torch can read.
  std::optional<Dump> list_one(const Source& source, const std::string& name) {
    switch (kind_of_file(source, name)) {
      case FileKind::safetensors:
        return list_safetensors(source);
      case FileKind::npy:
        return list_npy(source, dotted_stem(name));
      case FileKind::json:
        return list_json(source, name);
      case FileKind::pickle:
        return std::nullopt;
      case FileKind::zip:
        break;
    }
    const Sources members = list_zip(source);
    return is_torch_archive(members) ? std::nullopt : std::optional(list_archive(members));
  }

  Dump list_json(const Source& source, const fs::path& name) const {
    if (source.size() > kLongestJson) {
      throw InputError("the JSON file is larger than 256 MiB", "JSON holds options here, not tensors.",
                       "move it out of the dump.");
    }
    std::vector<fs::path> described;
    const auto open_beside = [&](const std::string& path) {
      std::optional<Source> file = open_((name.parent_path() / path).lexically_normal());
      if (file && !file->path().empty()) described.push_back(file->path());
      return file;
    };
    Dump dump = list_description(decode_text(source.text(0, source.size())), name.stem().string(),
                                 extension_of(name) == ".jsonl", open_beside);
    dump.files = std::move(described);
    return dump;
  }

  Dump list_archive(const Sources& members) const {
    if (depth_ == kDeepestArchive) {
      throw InputError("archives are nested too deeply", "two levels are read.",
                       "unpack it, and name the folder.");
    }
    Sources listed = members;
    std::erase_if(listed, [](const auto& member) { return !is_listed(member.first); });
    const Open open = [&](const fs::path& relative) {
      const auto found = members.find(relative.generic_string());
      return found == members.end() ? std::nullopt : std::optional(found->second);
    };
    return merge_files(Lister("", open, torch_, depth_ + 1).list(listed));
  }

  fs::path root_;
  Open open_;
  const TorchReader& torch_;
  int depth_;
};

Source open_file(const fs::path& path) {
  try {
    return Source::of_file(path);
  } catch (const InputError& error) {
    throw error.within(path.string());
  }
}

Sources files_below(const fs::path& folder) try {
  Sources files;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    const fs::path relative = entry->path().lexically_relative(folder);
    if (is_hidden(relative.filename())) entry.disable_recursion_pending();
    if (is_listed(relative) && !entry->is_directory())
      files.emplace(relative.generic_string(), open_file(*entry));
  }
  if (!files.empty()) return files;
  throw InputError(fmt::format("{}: the folder holds no dump", folder.string()),
                   fmt::format("no file in it ends in {}.", fmt::join(kExtensions, ", ")),
                   "check the path, or name the file itself.");
} catch (const fs::filesystem_error& error) {
  throw InputError(fmt::format("{}: the folder cannot be read", folder.string()),
                   error.code().message() + ".", "check that you may read everything in it.");
}

}  // namespace

DumpFiles list_dump_files(const fs::path& path, const TorchReader& torch) {
  std::error_code ignored;
  const bool folder = fs::is_directory(path, ignored);
  const fs::path root = folder ? path : path.parent_path();
  const Open open = [&](const fs::path& relative) {
    return fs::exists(root / relative, ignored) ? std::optional(open_file(root / relative)) : std::nullopt;
  };
  return Lister(root, open, torch)
      .list(folder ? files_below(path) : Sources{{path.filename(), open_file(path)}});
}

Dump list_dump(const Source& source, const std::string& name, const TorchReader& torch) {
  const Open nothing = [](const fs::path&) { return std::nullopt; };
  return merge_files(Lister("", nothing, torch).list({{name, source}}));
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
