// Where a command's report goes: the terminal, and the files that --json, --html, --junit and --markdown
// name.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/cli/command.h"
#include "verify/report/report.h"

namespace fla_verify::cli {

class Output {
 public:
  void declare(Flags& flags);

  // What a command reads.
  struct Inputs {
    std::vector<std::filesystem::path> files;
    std::vector<std::string> implementations;  // as --impl takes them
  };

  // For use before the run. Throws InputError if a file cannot be written, is named twice, or is one of
  // the inputs, which it would overwrite. `extra` is one more file to be written.
  void check(const Inputs& inputs, const std::string& extra = "") const;

  // Prints the report, writes the files, and returns the exit code.
  int emit(Report report) const;

  // Only writes the files, for a command that judges nothing and prints in its own way.
  void write(const Report& report) const;

 private:
  struct File {
    std::string flag, help;
    std::string (*render)(const Report&);
    std::string path;
  };

  static std::vector<File> formats();

  std::vector<File> files_ = formats();
};

}  // namespace fla_verify::cli
