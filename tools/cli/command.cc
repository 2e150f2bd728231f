#include "tools/cli/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <iostream>
#include <span>

#include "reference/core/error.h"

namespace fla_verify::cli {
namespace {

// An empty value means an absent flag, but without --impl another kernel would be judged. And CLI11 takes the
// value of "--flag=" from the next word.
void refuse_empty_values(std::span<char*> words) {
  std::string previous;
  for (const std::string word : words) {
    const bool bare = word.starts_with("--") && word.find('=') == word.size() - 1;
    if (bare || (word.empty() && previous == "--impl")) {
      throw InputError(
          (bare ? word.substr(0, word.size() - 1) : previous) + " is followed by an empty value.",
          "a variable that is not set gives such a one.", "give a value, or leave the flag out.");
    }
    previous = word;
  }
}

}  // namespace

void Flags::add(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag_callback(name, [&value] { value = true; }, help);
}

void Flags::add(const std::string& name, std::string& value, const std::string& help) {
  app_.add_option(name, value, help);
}

void Flags::add(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  CLI::Option* option = app_.add_option(name, values, help);
  // One value for each use of a flag, so that it does not swallow the positional arguments after it.
  if (name.starts_with('-')) option->allow_extra_args(false);
}

void Flags::add(const std::string& name, std::optional<int64_t>& value, const std::string& help,
                int64_t least) {
  const auto store = [name, &value, least](const std::string& text) {
    int64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || end != text.data() + text.size() || number < least) {
      throw InputError(name + " is '" + text + "'.",
                       name + " takes a whole number of at least " + std::to_string(least) + ".",
                       "write it in digits, as in " + name + " " + std::to_string(least + 4) + ".");
    }
    value = number;
  };
  app_.add_option_function<std::string>(name, store, help)->type_name("N");
}

void Flags::require(const std::string& name) {
  app_.get_option(name.substr(name.rfind(',') + 1))->required();
}

std::vector<CommandEntry>& commands() {
  static std::vector<CommandEntry> entries;
  return entries;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Proves a linear-attention kernel right, or shows how it is wrong.", "fla-verify");
  app.set_version_flag("--version", "fla-verify " FLA_VERIFY_VERSION);
  app.footer(
      "Exit codes: 0 passed; 1 a wrong result, a crash or a hang; 2 bad usage or input; 3 not verified.");
  app.require_subcommand(0, 1);

  std::ranges::sort(commands(), {}, &CommandEntry::order);
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> made;
  std::vector<std::string> names;
  for (const CommandEntry& entry : commands()) {
    CLI::App* subcommand = app.add_subcommand(entry.name, entry.summary);
    subcommand->group(entry.summary.empty() ? "" : "Commands");
    if (!entry.summary.empty()) names.push_back(entry.name);
    Flags flags(*subcommand);
    made.emplace_back(subcommand, entry.make()).second->declare(flags);
  }

  const std::string first = argc > 1 ? argv[1] : "";
  const bool known = std::ranges::count(commands(), first, &CommandEntry::name) > 0;
  if (!first.empty() && !first.starts_with('-') && !known) {
    throw InputError("there is no command '" + first + "'.", "the first argument names a command.",
                     suggest(first, names));
  }
  refuse_empty_values(std::span(argv, argc).subspan(std::min(argc, 1)));
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what(), "the arguments do not fit the command.",
                     "see `fla-verify " + (known ? first + " " : "") + "--help`.");
  }
  for (const auto& [subcommand, command] : made) {
    if (subcommand->parsed()) return command->run();
  }
  std::cerr << app.help();
  throw InputError("no command was given.", "the first argument names a command.", "try `fla-verify check`.");
}

}  // namespace fla_verify::cli
