#include "tools/cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <set>

#include "reference/tensor/error.h"
#include "tools/cli/shared_flags.h"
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

}  // namespace

Flags output_flags() {
  Flags flags;
  for (const ReportFormat& format : report_formats()) flags.push_back({format.flag, Flag::text, format.help});
  flags.push_back({"--overwrite", Flag::toggle, "Replace output files even if they hold something else."});
  return flags;
}

Output::Output(const Arguments& arguments) : arguments_(arguments) {
  for (const ReportFormat& format : report_formats()) {
    for (const std::string& path : arguments.list({format.flag})) files_.emplace_back(&format, path);
  }
}

void Output::check(const std::vector<std::filesystem::path>& inputs, const std::string& extra) const {
  std::set<std::filesystem::path> taken;
  for (const auto& path : inputs) taken.insert(resolved(path));
  std::vector<std::string> sources = arguments_.list(kDefine);
  sources.push_back(arguments_.text(kImpl));
  for (const std::string& source : sources) {
    for (const auto& path : implementation_files(source)) taken.insert(resolved(path));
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
  for (const auto& [format, path] : files_) claim(path);
  for (const auto& [format, path] : files_)
    refuse_loss(format->flag, path, loss_by_report(path, *format, arguments_.command));
}

void Output::refuse_loss(const std::string& flag, const std::string& path, const std::string& loss) const {
  if (loss.empty() || arguments_.has({"--overwrite"})) return;
  throw InputError(fmt::format("'{}' {}.", path, loss), fmt::format("{} would replace it.", flag),
                   fmt::format("put the name of a new file after {}, or pass --overwrite.", flag));
}

bool Output::writes(const std::filesystem::path& path) const {
  return std::ranges::any_of(files_,
                             [&](const auto& file) { return resolved(file.second) == resolved(path); });
}

// The files go first, because a closed pipe ends the program. One that fails costs neither the others nor the
// terminal its copy.
void Output::write(const Report& report, const std::string& printed) const {
  std::optional<InputError> failure;
  for (const auto& [format, path] : files_) {
    try {
      write_file(path, format->render(report));
    } catch (const InputError& error) {
      failure = error;
    }
  }
  std::cout << printed << std::flush;
  if (failure) throw InputError(*failure);
}

int Output::emit(Report report) const {
  report.drop_unused_maps();
  write(report, to_terminal(report, isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr));
  return report.exit_code();
}

}  // namespace fla_verify::cli
