// What a subcommand of fla-verify is. Each lives in one file under commands/ and registers itself.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace fla_verify::cli {

// Declares a command's arguments. Names are CLI11's: "--impl", "-o,--out", or "OP" for a positional one.
// Only command.cc includes CLI11, which takes long to compile.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void add(const std::string& name, bool& value, const std::string& help);
  void add(const std::string& name, std::string& value, const std::string& help);
  void add(const std::string& name, std::vector<std::string>& values, const std::string& help);
  void add(const std::string& name, std::optional<int64_t>& value, const std::string& help,
           int64_t least = 0);
  void require(const std::string& name);  // one already added

  std::string command() const;  // whose flags these are

 private:
  CLI::App& app_;
};

class Command {
 public:
  virtual ~Command() = default;
  virtual void declare(Flags& flags) = 0;

  // Returns the exit code. InputError becomes 2 and Unavailable 3.
  virtual int run() = 0;
};

struct CommandEntry {
  std::string name;
  std::string summary;  // empty hides the command
  int order = 0;        // in --help
  std::function<std::unique_ptr<Command>()> make;
};

std::vector<CommandEntry>& commands();

// Parses the command line and runs the command that it names. Throws InputError for bad usage.
int dispatch(int argc, char** argv);

// const Registration<Check> registration("check", 10, "Run a fixed suite of revealing cases.");
template <class Type>
struct Registration {
  Registration(const char* name, int order, const char* summary) {
    commands().push_back({name, summary, order, [] { return std::make_unique<Type>(); }});
  }
};

}  // namespace fla_verify::cli
