#include "tools/cli/command.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <iostream>
#include <ranges>

#include "reference/tensor/error.h"
#include "tools/cli/report_files.h"
#include "tools/cli/shared_flags.h"
#include "verify/execute/defined.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify::cli {
namespace {

InputError empty_value(const std::string& problem) {
  return {problem, "a variable that is not set gives such a one.", "give a value, or leave it out."};
}

bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\r\n,") == std::string_view::npos; }

// An empty value would read as an absent flag, and another run than the one meant would pass. This looks at
// the words themselves, because CLI11 takes the value of "--flag=" from the next one.
void refuse_empty_values(const Words& words) {
  std::string previous;
  for (const std::string& word : words) {
    const std::size_t equals = word.starts_with("--") ? word.find('=') : std::string::npos;
    if (equals != std::string::npos) previous = word.substr(0, equals);
    if (is_blank(word.substr(equals + 1)))
      throw empty_value(previous.empty() ? "the first argument is empty."
                                         : previous + " is followed by an empty value.");
    previous = word;
  }
}

// Without quotes, a variable that is not set leaves no word at all, and the flag takes the next flag.
void refuse_flags_as_values(CLI::Option& option) {
  option.each([name = option.get_name()](const std::string& value) {
    if (value.size() > 1 && value[0] == '-' && (value[1] == '-' || std::isalpha(value[1] & 0xff) != 0))
      throw empty_value(name + " has no value before " + value + ".");
  });
}

std::string long_name(const Flag& flag) { return flag.name.substr(flag.name.rfind(',') + 1); }

std::string checked_number(const Flag& flag, const std::string& text) {
  const std::optional<int64_t> number = parse_number<int64_t>(text);
  if (number >= flag.least) return std::to_string(*number);
  throw InputError(fmt::format("{} is '{}'.", flag.name, text),
                   fmt::format("{} takes a whole number of at least {}.", flag.name, flag.least),
                   fmt::format("write it in digits, as in {} {}.", flag.name, flag.least + 4));
}

void declare(CLI::App& app, const Flag& flag, Arguments& arguments) {
  const auto store = [&](const Words& values) { arguments.given[flag.name] = values; };
  if (flag.kind == Flag::toggle) {
    app.add_flag_callback(flag.name, [store] { store({""}); }, flag.help);
  } else if (flag.kind == Flag::number) {
    const auto checked = [store, &flag](const std::string& text) { store({checked_number(flag, text)}); };
    app.add_option_function<std::string>(flag.name, checked, flag.help)->type_name("N");
  } else {
    const auto store_one = [store](const std::string& text) { store({text}); };
    CLI::Option* option = flag.kind == Flag::list
                              ? app.add_option_function<Words>(flag.name, store, flag.help)
                              : app.add_option_function<std::string>(flag.name, store_one, flag.help);
    // One value for each use of a flag, so that it does not swallow the positional arguments after it.
    if (option->nonpositional()) refuse_flags_as_values(*option->allow_extra_args(false));
    option->required(flag.required);
  }
}

std::vector<Command>& commands() {
  static std::vector<Command> all;
  return all;
}

// An OP that is FILE.py:NAME becomes --define and the operator's name, which is how other commands repeat it.
void load_definitions(Arguments& arguments) {
  inherit_defined_operators();
  for (const std::string& source : arguments.list(kDefine)) load_defined_operator(source);
  if (!arguments.has(kOperators)) return;
  for (std::string& word : arguments.given[kOperators.name]) {
    if (word.find(':') == std::string::npos && !word.ends_with(".py")) continue;
    arguments.given[kDefine.name].push_back(word);
    word = load_defined_operator(word).name;
  }
}

int parse_and_run(const Words& words, EarlierReports& earlier) {
  CLI::App app("Finds out whether a linear-attention kernel is right, and how it is wrong.", "fla-verify");
  app.set_version_flag("--version", "fla-verify " FLA_VERIFY_VERSION);
  app.footer(
      "Exit codes: 0 passed; 1 a wrong result, a crash or a hang; 2 bad usage or input; 3 not verified.");
  app.require_subcommand(0, 1);

  std::ranges::sort(commands(), {}, &Command::order);
  Arguments arguments{words.empty() ? "" : words.front()};
  Words names;
  for (const Command& command : commands()) {
    CLI::App* subcommand = app.add_subcommand(command.name, command.summary);
    subcommand->group(command.summary.empty() ? "" : "Commands");
    if (!command.summary.empty()) names.push_back(command.name);
    for (const Flag& flag : std::views::join(command.flags)) declare(*subcommand, flag, arguments);
    if (subcommand->get_option_no_throw(kDefine.name) == nullptr) declare(*subcommand, kDefine, arguments);
  }

  const std::string& first = arguments.command;
  const bool known = contains(commands(), first, &Command::name);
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
  for (const Command& command : commands()) {
    if (!app.got_subcommand(command.name)) continue;
    earlier.mark_unfinished();
    load_definitions(arguments);
    return command.run(arguments);
  }
  std::cerr << app.help();
  throw InputError("no command was given.", "the first argument names a command.", "try `fla-verify check`.");
}

}  // namespace

std::string Arguments::text(const Flag& flag, const std::string& absent) const {
  return has(flag) ? list(flag).front() : absent;
}

std::optional<int64_t> Arguments::number(const Flag& flag) const { return parse_number<int64_t>(text(flag)); }

Words Arguments::repeat(const Flags& flags, Words words) const {
  for (const Flag& flag : flags) {
    for (const std::string& value : list(flag)) {
      if (flag.name.starts_with('-')) words.push_back(long_name(flag));
      if (flag.kind != Flag::toggle) words.push_back(value);
    }
  }
  return words;
}

double Arguments::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Command::Command(std::string name, int order, std::string summary, std::vector<Flags> flags, Run run)
    : name(std::move(name)), order(order), summary(std::move(summary)), flags(std::move(flags)), run(run) {
  commands().push_back(*this);
}

int dispatch(const Words& words) {
  EarlierReports earlier(words);
  try {
    return parse_and_run(words, earlier);
  } catch (const std::exception& error) {
    earlier.mark_failed(error);
    throw;
  }
}

}  // namespace fla_verify::cli
