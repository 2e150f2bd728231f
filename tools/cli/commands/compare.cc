#include "verify/explain/diagnose/compare.h"

#include <fmt/format.h>

#include <cstdio>
#include <set>

#include "reference/tensor/error.h"
#include "tools/cli/dumps.h"
#include "tools/cli/output.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

const Flag kRequireResults{
    "--require-results", Flag::toggle,
    "Require every result of a dump, as of an exported case. --map NAME= excuses one."};

class Compare {
 public:
  explicit Compare(const Arguments& arguments) : arguments_(arguments) {}

  // One unreadable file among many costs neither the others' verdicts nor its own exit code.
  int run() {
    auto [calls, passed_over] = find_calls(arguments_);
    const Output output(arguments_);
    output.check(paths_of(calls));
    std::erase_if(passed_over, [&](const std::string& path) { return output.writes(path); });

    std::vector<InputError> errors;
    for (const FoundCall& call : calls) {
      try {
        add(call, read_call(call, settings_));
      } catch (const InputError& error) {
        errors.push_back(error);
      }
    }
    int exit_code = 0;
    if (!report_.cases.empty()) {
      finish(calls.size() == 1, errors);
      report_.incomplete = why_incomplete(passed_over, std::ssize(errors));
      report_.seconds = arguments_.seconds();
      exit_code = output.emit(std::move(report_));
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
    if (is_failure(judged.status)) judged.replay = replay_command(arguments_, call);
    add_new(report_.operators, judged.op);
    for (const std::string& note : file.notes) files_by_note_[note].push_back(call.name());
    if (file.metadata.contains(kSourceKey)) sources_.insert(file.metadata.at(kSourceKey));
    if (file.metadata.contains(kConventionKey)) conventions_.insert(file.metadata.at(kConventionKey));
    const bool exported = file.metadata.contains(kCaseKey);
    if (judged.status == Status::inconclusive && !exported) unsettled_.push_back(call.name());
    report_.add(std::move(judged));
    unanswered_ += file.results.empty();
    if (file.results.empty()) return;
    Words missing = missing_results(file, exported || arguments_.has(kRequireResults));
    // A name in --map was found, or is excused.
    std::erase_if(missing, [&](const std::string& name) { return settings_.map.contains(name); });
    lacking_ += !missing.empty();
    for (const std::string& name : missing) add_new(missing_, name);
  }

  void finish(bool single, const std::vector<InputError>& errors) {
    for (const auto& [note, files] : files_by_note_) {
      const std::string which = files.size() == 1 ? files.front() : counted(std::ssize(files), "file");
      report_.notes.push_back(single ? note : fmt::format("{}: {}", which, note));
    }
    for (const InputError& error : errors) report_.notes.push_back("not read: " + error.problem());
    if (!conventions_.empty()) report_.settings[kConventionKey] = joined(conventions_, "; ");
    if (sources_.size() == 1) report_.settings["source"] = *sources_.begin();
  }

  std::string why_incomplete(const std::vector<std::string>& passed_over, int64_t unreadable) const {
    std::vector<std::string> reasons;
    if (unreadable > 0) reasons.push_back(counted(unreadable, "file") + " could not be read");
    if (unanswered_ > 0) {
      reasons.push_back(fmt::format("results are missing for {} of {}", counted(unanswered_, "case"),
                                    with_commas(std::ssize(report_.cases))));
    }
    if (lacking_ > 0) {
      reasons.push_back(fmt::format(
          "some results are missing for {}: {} (if the kernel never gives one, pass --map {}=, or "
          "--forward-only for all gradients)",
          counted(lacking_, "case"), join_words(missing_), missing_.size() == 1 ? missing_.front() : "NAME"));
    }
    if (!unsettled_.empty())
      reasons.push_back("rounding leaves the verdict open for " + quoted_list(unsettled_));
    if (!passed_over.empty()) {
      reasons.push_back(
          fmt::format("no call could be read from {} (move {} away, or name the files to judge)",
                      quoted_list(passed_over), passed_over.size() == 1 ? "it" : "them"));
    }
    return joined(reasons, "; ");
  }

  const Arguments& arguments_;
  const BindSettings settings_ = bind_settings(arguments_);
  Report report_ = start_report("compare");
  int64_t unanswered_ = 0;              // cases without any result
  int64_t lacking_ = 0;                 // cases with some, but not all that they need
  std::vector<std::string> missing_;    // from those
  std::vector<std::string> unsettled_;  // dumps that neither pass nor fail
  std::map<std::string, std::vector<std::string>> files_by_note_;
  std::set<std::string> sources_, conventions_;
};

const Command compare_command(
    "compare", 50, "Judge the results stored in case files or dumps.",
    {dump_flags("Case files, dumps or folders of them; then, if apart, their results."),
     {kRequireResults},
     output_flags()},
    [](const Arguments& arguments) { return Compare(arguments).run(); });

}  // namespace
}  // namespace fla_verify::cli
