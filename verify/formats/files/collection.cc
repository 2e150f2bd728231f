#include "verify/formats/files/collection.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/formats/files/names.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

namespace fs = std::filesystem;

// What shares one stem in a folder: a subfolder, a file, or a file and its JSON.
struct Entry {
  FoundCall found;
  fs::path folder;  // if it is one
  DumpFiles files;  // by their paths from that folder, else by name
};

std::string stem_of(const fs::path& path) {
  return (path.has_filename() ? path : path.parent_path()).stem().string();
}

std::map<std::string, Entry> entries_of(const fs::path& root, const DumpFiles& files) {
  std::map<std::string, Entry> entries;
  for (const auto& [name, dump] : files) {
    const std::size_t slash = name.find('/');
    const fs::path path = root / name.substr(0, slash);
    Entry& entry = entries[slash == std::string::npos ? stem_of(path) : name.substr(0, slash + 1)];
    if (slash != std::string::npos) entry.folder = path;
    add_new(entry.found.paths, path);
    entry.files[name.substr(slash + 1)] = dump;
  }
  for (auto& [stem, entry] : entries) entry.found.dump = merge_files(entry.files);
  return entries;
}

class Finder {
 public:
  explicit Finder(const BindSettings& settings) : settings_(settings) {}

  void add(const fs::path& path, const PickleReader& unpickle) {
    const auto [files, unread] = list_dump_files(path, unpickle);
    std::error_code ignored;
    const bool folder = fs::is_directory(path, ignored);
    append(passed_over, unread);
    if (files.empty() && !awaiting_.empty()) return;  // the folder of results, in which none has arrived
    if (files.empty()) {
      throw InputError(path.string() + ": the folder holds no dump",
                       "no file in it is safetensors, .npy, .npz, a torch.save file or JSON.",
                       "check the path. Raw binary needs a JSON description: see docs/file-formats.md.");
    }
    for (const auto& [name, dump] : files) {
      if (is_meaningless(name, dump)) passed_over.push_back(folder ? path / name : path);
    }
    std::map<std::string, Entry> entries = entries_of(folder ? path : path.parent_path(), files);
    if (std::erase_if(entries, [&](const auto& entry) { return complete_namesake(entry.second.found); })) {
      for (const auto& [stem, entry] : entries) add_leftover(entry.found);
      return;
    }
    const std::vector<FoundCall> more =
        folder ? calls_in(path, files) : std::vector<FoundCall>{{{path}, merge_files(files)}};
    if (calls.size() == 1 && more.size() == 1 && !(is_call(calls[0].dump) && is_call(more[0].dump))) {
      return complete(calls[0], more[0]);
    }
    for (const FoundCall& call : more) {
      if (!holds(call.dump, is_result)) awaiting_.emplace(stem_of(call.paths.front()), calls.size());
      calls.push_back(call);
    }
  }

  std::vector<FoundCall> calls;
  std::vector<std::string> passed_over;

 private:
  static bool is_first_input(const Operator& op, std::string_view name) {
    return name == op.inputs.front().name;
  }

  // Without a known operator, the likeliest will do: binding will ask for one.
  const Operator* operator_of(const Dump& dump) const {
    const bool named =
        std::ranges::count_if(dump.values, [](const auto& v) { return leaf_of(v.first) == "op"; }) == 1;
    if (named || settings_.set.contains("op")) return named_operator(dump, settings_);
    const std::vector<const Operator*> likely = likely_operators(dump);
    return likely.empty() ? nullptr : likely.front();
  }

  std::string meaning(const Operator& op, const std::string& name) const {
    for (const auto& [target, given] : settings_.map) {
      if (!given.empty() && (name == given || name.ends_with("." + given))) return target;
    }
    return tensor_meaning(op, name).value_or("");
  }

  bool holds(const Dump& dump, bool (*test)(const Operator&, std::string_view)) const {
    const Operator* op = operator_of(dump);
    return op != nullptr && std::ranges::any_of(dump.tensors, [&](const auto& tensor) {
             return test(*op, meaning(*op, tensor.first));
           });
  }

  // Several tensors with no name that an operator knows may be a call of their own, with positional
  // arguments.
  bool is_meaningless(const std::string& file, const Dump& dump) const {
    if (dump.tensors.empty()) return dump.values.empty() && !dump.notes.empty();
    const auto is_known = [&](const auto& tensor) {
      const std::string name = join_names(dotted_stem(file), tensor.first);
      return std::ranges::any_of(operators(),
                                 [&](const Operator* op) { return !meaning(*op, name).empty(); });
    };
    return dump.tensors.size() > 1 && std::ranges::none_of(dump.tensors, is_known);
  }

  // A loose q.npy is only a part of one.
  bool is_call(const Dump& dump) const {
    return (dump.case_file || dump.tensors.size() > 1) && holds(dump, is_first_input);
  }

  std::vector<FoundCall> calls_in(const fs::path& folder, const DumpFiles& files) const {
    std::vector<FoundCall> parts, options;
    for (const auto& [stem, entry] : entries_of(folder, files)) {
      append(entry.found.dump.tensors.empty() ? options : parts,
             entry.folder.empty() ? std::vector{entry.found} : calls_in(entry.folder, entry.files));
    }
    const auto whole =
        std::ranges::count_if(parts, [&](const FoundCall& part) { return is_call(part.dump); });
    if (whole < 2 && (whole == 0 || parts.size() > 1)) return {{{folder}, merge_files(files)}};
    std::erase_if(options, [](const FoundCall& shared) { return shared.dump.values.empty(); });
    for (FoundCall& part : parts) {
      for (const FoundCall& shared : options) complete(part, shared);
    }
    return parts;
  }

  // Of a whole second call only the results count: the kernel may have changed its inputs in place.
  void complete(FoundCall& call, FoundCall more) const {
    if (is_call(call.dump) && is_call(more.dump)) {
      const Operator& op = *operator_of(call.dump);
      std::erase_if(more.dump.tensors,
                    [&](const auto& tensor) { return !is_result(op, meaning(op, tensor.first)); });
    }
    call.dump.add("", more.dump);
    append(call.paths, more.paths);
  }

  static void require_same_case(const FoundCall& call, const FoundCall& results) {
    const auto own = call.dump.values.find(kCaseKey), other = results.dump.values.find(kCaseKey);
    if (own == call.dump.values.end() || other == results.dump.values.end() || own->second == other->second)
      return;
    throw InputError(
        fmt::format("{}: these are the results of another case", results.name()),
        fmt::format("they are for '{}', and {} is '{}'.", other->second, call.name(), own->second),
        "run the kernel on the present cases.");
  }

  bool complete_namesake(const FoundCall& results) {
    const auto [first, last] = awaiting_.equal_range(stem_of(results.paths.front()));
    if (first == last || std::next(first) != last || results.dump.tensors.empty()) return false;
    require_same_case(calls[first->second], results);
    complete(calls[first->second], results);
    awaiting_.erase(first);
    return true;
  }

  void add_leftover(const FoundCall& found) {
    if (found.dump.tensors.empty()) return;
    if (is_call(found.dump)) return calls.push_back(found);
    throw InputError(fmt::format("{}: these results belong to no case", found.name()),
                     "no earlier file has the same name, less its extension.",
                     "rename the file, or move it away.");
  }

  const BindSettings& settings_;
  std::multimap<std::string, std::size_t> awaiting_;  // calls without results, by stem
};

}  // namespace

std::string FoundCall::name() const { return joined(mapped(paths, &fs::path::native), " + "); }

Collection find_calls(const std::vector<fs::path>& paths, const BindSettings& settings,
                      const PickleReader& unpickle) {
  Finder finder(settings);
  for (const fs::path& path : paths) finder.add(path, unpickle);
  return {std::move(finder.calls), std::move(finder.passed_over)};
}

}  // namespace fla_verify
