#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "reference/tensor/error.h"
#include "verify/formats/files/json.h"
#include "verify/formats/files/readers.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

// Some writers have no integers, and give 64 as 64.0 or "64".
Json whole_number_or(const Json& json) {
  const std::string text = trimmed(scalar_text(json));
  const std::string_view digits =
      std::string_view(text).substr(0, text.size() - (text.ends_with(".0") ? 2 : 0));
  const std::optional<uint64_t> number = parse_number<uint64_t>(digits);
  if (number && std::to_string(*number) == digits) return *number;
  return json.is_string() ? Json(text) : json;
}

// Keys and strings without stray spaces.
Json tidied(const Json& json) {
  if (json.is_primitive()) return whole_number_or(json);
  Json result = json.is_object() ? Json::object() : Json::array();
  for (const auto& [key, item] : json.items()) {
    (json.is_object() ? result[trimmed(key)] : result.emplace_back()) = tidied(item);
  }
  return result;
}

std::optional<std::string> text_at(const Json& entry, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (entry.contains(key) && !entry[key].is_null()) return scalar_text(entry[key]);
  }
  return std::nullopt;
}

// Whether a key has the second of its two values; the first is the default.
bool has_second(const Json& entry, const char* key, const std::string& first, const std::string& second) {
  const std::string value = text_at(entry, {key}).value_or(first);
  if (lowered(value) == lowered(first) || lowered(value) == lowered(second))
    return lowered(value) == lowered(second);
  throw InputError(fmt::format("{} is '{}'", key, value), fmt::format("it is {} or {}.", first, second),
                   "use one of these.");
}

void require_beside(const std::string& file) {
  const std::filesystem::path path = std::filesystem::path(file).lexically_normal();
  if (path.is_relative() && !path.empty() && *path.begin() != "..") return;
  throw InputError(fmt::format("its file is '{}'", file),
                   "a description may name only files in or below its folder.",
                   "move the file there, and give its relative path.");
}

StoredTensor described_tensor(const Json& entry, const Source& file) {
  if (entry.contains("strides") || entry.contains("stride")) {
    throw InputError("it has strides", "raw tensors are read as dense.",
                     R"(write it contiguously and drop the key; for column-major data set "order": "F".)");
  }
  const Encoding encoding = {standard_type(scalar_text(entry["dtype"])), parse_shape(entry["shape"]),
                             has_second(entry, "order", "C", "F"),
                             has_second(entry, "byteorder", "little", "big")};
  if (!entry.contains("offset")) return stored_tensor(encoding, file);
  if (!entry["offset"].is_number_unsigned()) {
    throw InputError(fmt::format("its offset is {:.40}", to_text(entry["offset"])), "an offset counts bytes.",
                     "write it as a whole number.");
  }
  return stored_tensor(encoding, file.part(entry["offset"], stored_bytes(encoding)));
}

class Walker {
 public:
  Walker(std::string stem, const OpenBeside& open) : stem_(std::move(stem)), open_(open) {}

  void walk(const Json& json, const std::string& name) {
    const auto is_number = [](const Json& item) { return item.is_number(); };
    if (json.is_object() && json.contains("shape") && (json.contains("dtype") || json.contains("file"))) {
      add_tensor(json, text_at(json, {"name"}).value_or(name));
    } else if (json.is_primitive() || (json.is_array() && std::all_of(json.begin(), json.end(), is_number))) {
      dump.values[name] = scalar_text(json);
    } else {
      for (const auto& [key, item] : json.items()) walk(item, join_names(name, key));
    }
  }

  Dump dump;

 private:
  // Recorders also describe tensors that they store elsewhere: an entry with no file is one of those.
  void add_tensor(const Json& entry, const std::string& name) try {
    const std::optional<std::string> named = text_at(entry, {"file", "path", "filename"});
    const std::string base = name.empty() ? stem_ : name.substr(name.rfind('.') + 1);
    const std::optional<Source> file = named ? open_named(*named) : open_default(base);
    if (!file) return;
    if (!entry.contains("dtype"))
      throw InputError("it has no dtype", "raw bytes do not tell their type.",
                       R"(add one, as in "dtype": "bf16".)");
    dump.add(name, {.tensors = {{"", described_tensor(entry, *file)}}});
  } catch (const InputError& error) {
    throw error.within(fmt::format("tensor '{}'", name.empty() ? stem_ : name));
  }

  Source open_named(std::string file) const {
    std::ranges::replace(file, '\\', '/');
    require_beside(file);
    if (std::optional<Source> source = open_(file)) return *source;
    throw InputError(fmt::format("its file '{}' is not there", file),
                     "paths start at the description's folder.", "copy the file there, or mend the path.");
  }

  std::optional<Source> open_default(const std::string& base) const {
    require_beside(base + ".bin");
    const std::optional<Source> source = open_(base + ".bin");
    return source ? source : open_(base + ".raw");
  }

  std::string stem_;
  const OpenBeside& open_;
};

bool is_blank_or_comment(const std::string& line) {
  return line.empty() || line.starts_with('#') || line.starts_with("//");
}

}  // namespace

Dump list_description(std::string_view text, const std::string& stem, bool lines, const OpenBeside& open) {
  Walker walker(stem, open);
  const auto add = [&](std::string_view document, const std::string& name) {
    const Json json = parse_json(document);
    if (!json.contains("schema") || !json.contains("verdict")) walker.walk(tidied(json), name);
  };
  if (!lines) add(text, "");
  const char line_end = text.find('\n') == std::string_view::npos ? '\r' : '\n';
  int number = 0, records = 0;
  for (const std::string& line : split(lines ? text : "", line_end)) try {
      ++number;
      if (!is_blank_or_comment(trimmed(line))) add(trimmed(line), fmt::format("record{}", ++records));
    } catch (const InputError& error) {
      throw error.within(fmt::format("line {}", number));
    }
  return std::move(walker.dump);
}

}  // namespace fla_verify
