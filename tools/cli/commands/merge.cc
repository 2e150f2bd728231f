#include "fuzz/campaign/merge.h"

#include <algorithm>

#include "reference/tensor/error.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "verify/report/json_report.h"

namespace fla_verify::cli {
namespace {

class Merge : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("REPORT", paths_, "The JSON reports of a run's shards.");
    flags.require("REPORT");
    output_.declare(flags);
  }

  // An unreadable report costs neither the others' failures nor its own exit code.
  int run() override {
    const auto own = std::ranges::find_if(paths_, [&](const auto& path) { return is_own_report(path); });
    if (own != paths_.end() && paths_.size() > 1) paths_.erase(own);
    output_.check({.files = {paths_.begin(), paths_.end()}});
    std::vector<NamedReport> parts;
    std::vector<InputError> errors;
    for (const std::string& path : paths_) {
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
    const int exit_code = output_.emit(std::move(merged));
    if (!errors.empty()) throw InputError(errors.front());
    return exit_code;
  }

 private:
  // On a second run, a glob also matches the report that the first one wrote.
  bool is_own_report(const std::string& path) const try {
    return output_.writes(path) && read_report(path).command == "merge";
  } catch (const InputError&) {
    return false;
  }

  std::vector<std::string> paths_;
  Output output_;
};

const Registration<Merge> registration("merge", 130, "Join the reports of a run's shards.");

}  // namespace
}  // namespace fla_verify::cli
