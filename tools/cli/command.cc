#include "tools/cli/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <charconv>
#include <iostream>
#include <span>

#include "reference/tensor/error.h"
#include "tools/cli/report_files.h"

namespace fla_verify::cli {
namespace {

InputError empty_value(const std::string& problem) {
  return {problem, "a variable that is not set gives such a one.", "give a value, or leave it out."};
}

bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\r\n,") == std::string_view::npos; }

// An empty value would read as an absent flag, and another run than the one meant would pass. This looks at
// the words themselves, because CLI11 takes the value of "--flag=" from the next one.
void refuse_empty_values(std::span<const std::string> words) {
  std::string previous;
  for (const std::string& word : words) {
    const std::size_t equals = word.starts_with("--") ? word.find('=') : std::string::npos;
    if (equals != std::string::npos && is_blank(word.substr(equals + 1)))
      throw empty_value(word.substr(0, equals) + " is followed by an empty value.");
    if (is_blank(word)) {
      throw empty_value(previous.empty() ? "the first argument is empty."
                                         : previous + " is followed by an empty value.");
    }
    previous = word;
  }
}

// Without quotes, a variable that is not set leaves no word at all, and the flag takes the next flag.
void refuse_flags_as_values(CLI::Option& option) {
  if (!option.nonpositional()) return;
  option.each([name = option.get_name()](const std::string& value) {
    if (value.size() > 1 && value[0] == '-' && (value[1] == '-' || std::isalpha(value[1] & 0xff) != 0))
      throw empty_value(name + " has no value before " + value + ".");
  });
}

}  // namespace

void Flags::add(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag_callback(name, [&value] { value = true; }, help);
}

void Flags::add(const std::string& name, std::string& value, const std::string& help) {
  refuse_flags_as_values(*app_.add_option(name, value, help));
}

void Flags::add(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  CLI::Option* option = app_.add_option(name, values, help);
  // One value for each use of a flag, so that it does not swallow the positional arguments after it.
  if (name.starts_with('-')) option->allow_extra_args(false);
  refuse_flags_as_values(*option);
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

std::string Flags::command() const { return app_.get_name(); }

std::vector<CommandEntry>& commands() {
  static std::vector<CommandEntry> entries;
  return entries;
}

namespace {

int parse_and_run(std::span<const std::string> words, EarlierReports& earlier) {
  CLI::App app("Finds out whether a linear-attention kernel is right, and how it is wrong.", "fla-verify");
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

  const std::string first = words.empty() ? "" : words.front();
  const bool known = std::ranges::count(commands(), first, &CommandEntry::name) > 0;
  if (!first.empty() && !first.starts_with('-') && !known) {
    throw InputError("there is no command '" + first + "'.", "the first argument names a command.",
                     suggest(first, names));
  }
  refuse_empty_values(words);
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));  // CLI11 takes them from the back
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what(), "the arguments do not fit the command.",
                     "see `fla-verify " + (known ? first + " " : "") + "--help`.");
  }
  for (const auto& [subcommand, command] : made) {
    if (!subcommand->parsed()) continue;
    earlier.mark_unfinished();
    return command->run();
  }
  std::cerr << app.help();
  throw InputError("no command was given.", "the first argument names a command.", "try `fla-verify check`.");
}

}  // namespace

int dispatch(int argc, char** argv) {
  const std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  EarlierReports earlier(words);
  try {
    return parse_and_run(words, earlier);
  } catch (const std::exception& error) {
    earlier.mark_failed(error);
    throw;
  }
}

}  // namespace fla_verify::cli
