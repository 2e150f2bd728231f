// Where a command's report goes: the terminal, and the files that --json, --html, --junit and --markdown
// name.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/cli/command.h"
#include "tools/cli/report_files.h"
#include "verify/findings/report.h"

namespace fla_verify::cli {

Flags output_flags();

class Output {
 public:
  explicit Output(const Arguments& arguments);

  // For use before the run. Throws InputError if a file cannot be written, is named twice, is one of the
  // inputs or the file of --impl, or holds anything but an earlier report. `extra` is one more file to be
  // written, whose contents the caller looks at.
  void check(const std::vector<std::filesystem::path>& inputs = {}, const std::string& extra = "") const;

  // Throws InputError unless `loss` is empty or --overwrite is given. `loss` says what the file that `flag`
  // names is or holds, as in "holds the results of another kernel".
  void refuse_loss(const std::string& flag, const std::string& path, const std::string& loss) const;

  // Whether one of the reports goes there.
  bool writes(const std::filesystem::path& path) const;

  // Prints the report, writes the files, and returns the exit code.
  int emit(Report report) const;

  // Writes the files and prints only `printed`, for a command that judges nothing.
  void write(const Report& report, const std::string& printed = "") const;

 private:
  const Arguments& arguments_;
  std::vector<std::pair<const ReportFormat*, std::string>> files_;  // those that were named
};

}  // namespace fla_verify::cli
