// What a subcommand of fla-verify is. Each lives in one file under commands/ and registers itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace fla_verify::cli {

inline constexpr int kBadInput = 2, kNotVerified = 3;  // the exit codes of InputError and Unavailable

using Words = std::vector<std::string>;

struct Flag {
  enum Kind { toggle, text, list, number };

  std::string name;  // as CLI11 takes it: "--impl", "-o,--out", or "OP" for a positional argument
  Kind kind;
  std::string help;
  int64_t least = 0;  // of a number
  bool required = false;

  Flag with_help(const std::string& other) const { return {name, kind, other, least, required}; }
  Flag as_required() const { return {name, kind, help, least, true}; }
};

using Flags = std::vector<Flag>;

// A parsed command line. A flag that the command does not have reads as absent.
struct Arguments {
  std::string command;
  std::map<std::string, Words> given;  // by Flag::name
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

  bool has(const Flag& flag) const { return given.contains(flag.name); }
  Words list(const Flag& flag) const { return has(flag) ? given.at(flag.name) : Words(); }
  std::string text(const Flag& flag, const std::string& absent = "") const;
  std::optional<int64_t> number(const Flag& flag) const;

  // `words`, and then those of these flags that were given: for a command that repeats the run.
  Words repeat(const Flags& flags, Words words = {}) const;

  double seconds() const;  // since the command began
};

// Constructing one, as a constant of its file, registers it.
struct Command {
  using Run = int (*)(const Arguments&);  // returns the exit code

  Command(std::string name, int order, std::string summary, std::vector<Flags> flags, Run run);

  std::string name;
  int order;            // in --help
  std::string summary;  // empty hides the command
  std::vector<Flags> flags;
  Run run;
};

// Parses the command line and runs the command that it names. Throws InputError for bad usage.
int dispatch(const Words& words);

}  // namespace fla_verify::cli
