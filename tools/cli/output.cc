#include "tools/cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <set>

#include "reference/tensor/error.h"
#include "verify/execute/implementation.h"
#include "verify/formats/files/io.h"
#include "verify/report/terminal.h"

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

void Output::declare(Flags& flags) {
  command_ = flags.command();
  for (const ReportFormat& format : report_formats()) files_.push_back({&format});
  for (File& file : files_) flags.add(file.format->flag, file.path, file.format->help);
  flags.add("--overwrite", overwrite_, "Replace output files even if they hold something else.");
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
  for (const File& file : files_)
    refuse_loss(file.format->flag, file.path, loss_by_report(file.path, *file.format, command_));
}

void Output::refuse_loss(const std::string& flag, const std::string& path, const std::string& loss) const {
  if (loss.empty() || overwrite_) return;
  throw InputError(fmt::format("'{}' {}.", path, loss), fmt::format("{} would replace it.", flag),
                   fmt::format("put the name of a new file after {}, or pass --overwrite.", flag));
}

bool Output::writes(const std::filesystem::path& path) const {
  return std::ranges::any_of(
      files_, [&](const File& file) { return !file.path.empty() && resolved(file.path) == resolved(path); });
}

// One file that fails does not cost the others.
void Output::write(const Report& report) const {
  std::optional<InputError> failure;
  for (const File& file : files_) {
    try {
      if (!file.path.empty()) write_file(file.path, file.format->render(report));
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
