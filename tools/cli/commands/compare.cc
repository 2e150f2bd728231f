#include "verify/diagnose/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <set>

#include "reference/core/error.h"
#include "tools/cli/dumps.h"
#include "tools/cli/output.h"
#include "verify/conventions/files.h"
#include "verify/report/text.h"

namespace fla_verify::cli {
namespace {

class Compare : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("FILE", paths_, "Case files, dumps or folders of them; then, if apart, their results.");
    flags.require("FILE");
    flags.add("--require-results", require_results_,
              "Exit with 3 if any case lacks a result. --map NAME= excuses one.");
    dumps_.declare(flags);
    output_.declare(flags);
  }

  // One unreadable file among many costs neither the others' verdicts nor its own exit code.
  int run() override {
    const auto start = std::chrono::steady_clock::now();
    report_ = start_report("compare");
    const std::vector<FoundCall> calls = dumps_.find(paths_);
    output_.check({.files = paths_of(calls)});

    std::vector<InputError> errors;
    for (const FoundCall& call : calls) {
      try {
        add(call, read_call(call, dumps_.settings()));
      } catch (const InputError& error) {
        errors.push_back(error);
      }
    }
    int exit_code = 0;
    if (!report_.cases.empty()) {
      finish(calls.size() == 1, errors);
      report_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      exit_code = output_.emit(std::move(report_));
    }
    if (errors.empty()) return exit_code;
    for (auto error = errors.begin(); error + 1 != errors.end(); ++error) {
      fmt::print(stderr, "error: {}\n", printable(error->what(), /*keep_newlines=*/true));
    }
    throw InputError(errors.back());
  }

 private:
  void add(const FoundCall& call, const CaseFile& file) {
    CaseReport judged = compare_results(file, call.name());
    if (is_failure(judged.status)) judged.replay = dumps_.replay("compare", call);
    if (std::ranges::count(report_.operators, judged.op) == 0) report_.operators.push_back(judged.op);
    for (const std::string& note : file.notes) files_by_note_[note].push_back(call.name());
    if (file.metadata.contains("source")) sources_.insert(file.metadata.at("source"));
    if (file.metadata.contains(kConventionKey)) conventions_.insert(file.metadata.at(kConventionKey));
    report_.add(std::move(judged));
    const Metadata map = dumps_.settings().map;  // a name in it was found, or is excused
    lacking_ += std::ranges::any_of(file.call.results(), [&](const Field& result) {
      return !file.results.contains(result.name) && !map.contains(result.name);
    });
  }

  void finish(bool single, const std::vector<InputError>& errors) {
    for (const auto& [note, files] : files_by_note_) {
      const std::string which = files.size() == 1 ? files.front() : counted(std::ssize(files), "file");
      report_.notes.push_back(single ? note : fmt::format("{}: {}", which, note));
    }
    for (const InputError& error : errors) report_.notes.push_back("not read: " + error.problem());
    if (require_results_ && lacking_ > 0)
      report_.incomplete = "results are missing for " + counted(lacking_, "case");
    if (!errors.empty()) report_.incomplete = counted(std::ssize(errors), "file") + " could not be read";
    if (!conventions_.empty())
      report_.settings[kConventionKey] = fmt::format("{}", fmt::join(conventions_, "; "));
    if (sources_.size() == 1) report_.settings["source"] = *sources_.begin();
  }

  std::vector<std::string> paths_;
  bool require_results_ = false;
  DumpFlags dumps_;
  Output output_;

  Report report_;
  int64_t lacking_ = 0;  // cases without all their results
  std::map<std::string, std::vector<std::string>> files_by_note_;
  std::set<std::string> sources_, conventions_;
};

const Registration<Compare> registration("compare", 50, "Judge the results stored in case files or dumps.");

}  // namespace
}  // namespace fla_verify::cli
