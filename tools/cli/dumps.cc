#include "tools/cli/dumps.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/core/domain.h"
#include "reference/tensor/error.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

// "a=1,b=2". A comma that no "=" follows belongs to the value before it.
void add_pairs(const std::string& flag, std::string_view text, Metadata& pairs) {
  while (!text.empty()) {
    const std::size_t equals = text.find('='), next = text.find('=', equals + 1);
    const std::size_t comma = next == std::string_view::npos ? next : text.rfind(',', next);
    const std::size_t end = comma > equals ? std::min(comma, text.size()) : text.size();
    const std::string key = trimmed(text.substr(0, equals));
    if (equals == std::string_view::npos || key.empty()) {
      throw InputError(
          fmt::format("{} is given '{}'.", flag, text), "it takes KEY=VALUE.",
          fmt::format("write it as in {} {}.", flag, flag == "--map" ? "q=args.0" : "scale=0.125"));
    }
    pairs[key] = trimmed(text.substr(equals + 1, end - equals - 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
}

}  // namespace

Flags dump_flags(const std::string& help) {
  return {Flag{"FILE", Flag::list, help}.as_required(),
          {"--op", Flag::text, "The operator, where the file names none or another."},
          {"--set", Flag::list, "KEY=VALUE: an option, or head_first or state_v_first. May be repeated."},
          {"--map", Flag::list, "NAME=STORED: which stored tensor is which, as in q=args.0,do=grad_out."},
          kPrecision,
          kConvention.with_help("How the stored tensors are spelled, where the file does not say."),
          kForwardOnly.with_help("Leave out cotangents and gradients.")};
}

BindSettings bind_settings(const Arguments& arguments) {
  BindSettings settings = {.forward_only = arguments.has(kForwardOnly)};
  for (const std::string& text : arguments.list({"--set"})) add_pairs("--set", text, settings.set);
  for (const auto& [key, value] : settings.set) {
    if (!value.empty()) continue;
    throw InputError(fmt::format("--set gives {} an empty value.", key),
                     "a variable that is not set gives such a one.",
                     fmt::format("give a value, or write {}=none to ignore the one in the file.", key));
  }
  for (const std::string& text : arguments.list({"--map"})) add_pairs("--map", text, settings.map);
  for (const std::string& op : arguments.list({"--op"})) settings.set["op"] = op;
  for (const std::string& precision : arguments.list(kPrecision)) settings.set["precision"] = precision;
  for (const std::string& text : arguments.list(kConvention))
    settings.set[kConventionKey] = Convention::parse(text).text();
  if (settings.set.contains("op")) find_operator(settings.set["op"]);  // refused before any file is read
  return settings;
}

Collection find_calls(const Arguments& arguments) {
  const Words paths = arguments.list({"FILE"});
  return fla_verify::find_calls({paths.begin(), paths.end()}, bind_settings(arguments), pickle_reader());
}

FoundCall find_one_call(const Arguments& arguments) {
  auto [calls, passed_over] = find_calls(arguments);
  if (!passed_over.empty())
    calls.front().dump.notes.push_back("these files are not used: " + quoted_list(passed_over));
  if (calls.size() == 1) return std::move(calls.front());
  throw InputError(fmt::format("{} calls were found.", calls.size()), "this command takes one.",
                   fmt::format("name one of them, such as '{}'.", calls.front().paths.front().string()));
}

std::string replay_command(const Arguments& arguments, const FoundCall& call, const Words& more) {
  Words words = {"fla-verify", arguments.command};
  for (const std::filesystem::path& path : call.paths) {
    words.push_back((path.string().starts_with('-') ? "./" : "") + path.string());
  }
  words = arguments.repeat({kDefine}, words);
  const BindSettings given = bind_settings(arguments);
  for (const auto& [key, value] : given.set) {
    const bool has_flag = key == "op" || key == "precision" || key == kConventionKey;
    words.insert(words.end(), {has_flag ? "--" + key : "--set", has_flag ? value : key + "=" + value});
  }
  for (const auto& [key, value] : given.map) words.insert(words.end(), {"--map", key + "=" + value});
  if (given.forward_only) words.emplace_back("--forward-only");
  append(words, more);
  return shell_command(words);
}

CaseFile read_call(const FoundCall& call, const BindSettings& settings) try {
  CaseFile file = assemble_case(bind_dump(call.dump, settings));
  if (const std::optional<InputError> error = domain_error(file.call)) throw InputError(*error);
  return file;
} catch (const InputError& error) {
  throw error.within(call.name());
}

std::vector<std::filesystem::path> paths_of(const std::vector<FoundCall>& calls) {
  std::vector<std::filesystem::path> paths;
  for (const FoundCall& call : calls) {
    append(paths, call.paths);
    append(paths, call.dump.files);
  }
  return paths;
}

}  // namespace fla_verify::cli
