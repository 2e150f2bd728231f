#include "fuzz/campaign/merge.h"

#include <algorithm>

#include "reference/tensor/error.h"
#include "tools/cli/output.h"
#include "verify/report/formats.h"

namespace fla_verify::cli {
namespace {

const Flag kReports{"REPORT", Flag::list, "The JSON reports of a run's shards."};

// On a second run, a glob also matches the report that the first one wrote.
bool is_own_report(const Output& output, const std::string& path) try {
  return output.writes(path) && read_report(path).command == "merge";
} catch (const InputError&) {
  return false;
}

// An unreadable report costs neither the others' failures nor its own exit code.
int merge(const Arguments& arguments) {
  const Output output(arguments);
  Words paths = arguments.list(kReports);
  const auto own = std::ranges::find_if(paths, [&](const auto& path) { return is_own_report(output, path); });
  if (own != paths.end() && paths.size() > 1) paths.erase(own);
  output.check({paths.begin(), paths.end()});
  std::vector<NamedReport> parts;
  std::vector<InputError> errors;
  for (const std::string& path : paths) {
    try {
      parts.push_back({path, read_report(path)});
    } catch (const InputError& error) {
      errors.push_back(error);
    }
  }
  if (parts.empty()) throw InputError(errors.front());
  Report merged = merge_reports(std::move(parts));
  for (const InputError& error : errors) merged.notes.push_back("not read: " + error.problem());
  if (!errors.empty() && merged.incomplete.empty()) merged.incomplete = "a report could not be read";
  const int exit_code = output.emit(std::move(merged));
  if (!errors.empty()) throw InputError(errors.front());
  return exit_code;
}

const Command merge_command("merge", 130, "Join the reports of a run's shards.",
                            {{kReports.as_required()}, output_flags()}, merge);

}  // namespace
}  // namespace fla_verify::cli
