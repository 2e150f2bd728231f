#include "tools/cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <optional>
#include <set>

#include "reference/core/error.h"
#include "verify/files/io.h"
#include "verify/report/ci_formats.h"
#include "verify/report/html.h"
#include "verify/report/json_report.h"
#include "verify/report/terminal.h"
#include "verify/worker/implementation.h"

namespace fla_verify::cli {
namespace {

std::filesystem::path resolved(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path real =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return error ? path : real;
}

bool wants_colour() { return isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr; }

}  // namespace

std::vector<Output::File> Output::formats() {
  return {{"--json", "Write the whole report to this file, as JSON.", to_json},
          {"--html", "Write the report to this file, as a page that opens offline.", to_html},
          {"--junit", "Write the report to this file, as JUnit XML.", to_junit},
          {"--markdown", "Write a summary to this file, as Markdown.", to_markdown}};
}

void Output::declare(Flags& flags) {
  for (File& file : files_) flags.add(file.flag, file.path, file.help);
}

void Output::check(const Inputs& inputs, const std::string& extra) const {
  std::set<std::filesystem::path> taken;
  for (const std::filesystem::path& path : inputs.files) taken.insert(resolved(path));
  for (const std::string& name : inputs.implementations) {
    for (const std::filesystem::path& path : implementation_files(name)) taken.insert(resolved(path));
  }
  const auto claim = [&](const std::string& path) {
    if (path.empty()) return;
    check_writable(path);
    if (taken.insert(resolved(path)).second) return;
    throw InputError(fmt::format("'{}' is named twice.", path),
                     "this command also reads or writes that file, which would be lost.",
                     "give each output a file of its own.");
  };
  claim(extra);
  for (const File& file : files_) claim(file.path);
}

// One file that fails does not cost the others.
void Output::write(const Report& report) const {
  std::optional<InputError> failure;
  for (const File& file : files_) {
    try {
      if (!file.path.empty()) write_file(file.path, file.render(report));
    } catch (const InputError& error) {
      failure = error;
    }
  }
  if (failure) throw InputError(*failure);
}

// The files go first, because a closed pipe ends the program. The terminal gets its copy whatever they do.
int Output::emit(Report report) const {
  report.drop_unused_maps();
  const auto print = [&] { std::cout << to_terminal(report, wants_colour()) << std::flush; };
  try {
    write(report);
  } catch (const InputError&) {
    print();
    throw;
  }
  print();
  return report.exit_code();
}

}  // namespace fla_verify::cli
