#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "reference/core/domain.h"
#include "reference/tensor/error.h"
#include "tools/cli/dumps.h"
#include "tools/cli/output.h"
#include "verify/explain/diagnose/compare.h"
#include "verify/explain/diagnose/diagnosis.h"
#include "verify/explain/diagnose/inspection.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

// Gradients that were saved without their cotangents cannot be judged. Returns those that are not finite.
std::vector<std::string> drop_orphan_gradients(Bound& bound) {
  const auto is = [&](Field::Kind kind) {
    return [&bound, kind](const auto& entry) { return kind_of(*bound.op, entry.first) == kind; };
  };
  Tensors& tensors = bound.contents.tensors;
  if (std::ranges::any_of(tensors, is(Field::Kind::cotangent))) return {};
  std::vector<std::string> broken;
  for (const auto& entry : tensors) {
    const auto is_finite = [](double x) { return std::isfinite(x); };
    if (is(Field::Kind::gradient)(entry) && !std::ranges::all_of(entry.second.values(), is_finite))
      broken.push_back(entry.first);
  }
  if (std::erase_if(tensors, is(Field::Kind::gradient)) > 0) {
    bound.notes.emplace_back("the stored gradients cannot be judged without the upstream gradient");
  }
  return broken;
}

// The same for any spelling of the dump's path, and without the folders that lead to it.
std::string origin_of(const FoundCall& call) {
  return std::filesystem::canonical(call.paths.front()).filename();
}

// What writing a cut there would destroy. An earlier cut of the same dump is no loss.
std::string loss_by_cut(const std::filesystem::path& path, const FoundCall& call) {
  if (!has_content(path) || read_metadata(path).value_or(Metadata())[kCutFromKey] == origin_of(call))
    return "";
  return fmt::format("was not cut from '{}'", origin_of(call));
}

const Flag kCut{"--cut", Flag::text, "Write a small case file with the same diagnosis here."};

class Diagnose {
 public:
  explicit Diagnose(const Arguments& arguments) : arguments_(arguments) {}

  int run() {
    const FoundCall call = find_one_call(arguments_);
    const Output output(arguments_);
    output.check(paths_of({call}), cut_);
    output.refuse_loss(kCut.name, cut_, loss_by_cut(cut_, call));
    CaseFile file = read(call);
    Diagnosis diagnosis = examine(file, call.name());
    if (diagnosis.culprit == Culprit::undetermined && !broken_gradients_.empty()) {
      diagnosis.report.status = Status::inconclusive;
      diagnosis.report.needs =
          fmt::format("the upstream gradient: {} came out non-finite, and it may have been so too",
                      join_words(broken_gradients_));
    }
    if (const std::vector<std::string> missing = missing_results(file, false); !missing.empty())
      report_.incomplete = "there is no result for " + join_words(missing);
    add_profile(file, diagnosis);
    if (!cut_.empty()) write_cut(file, diagnosis, origin_of(call));

    Words more = arguments_.repeat({kImpl, kNames, kDeclare});
    for (const std::string& flag : inferred_) more.insert(more.end(), {"--set", flag + "=true"});
    diagnosis.report.replay = replay_command(arguments_, call, more);
    if (!inferred_.empty()) state_inference(file.call.op(), diagnosis.report);
    report_.diagnosis = name_of(diagnosis.culprit);
    report_.headline = headline_of(diagnosis.culprit);
    report_.operators = {file.call.op().name};
    report_.settings["call"] = describe_call(file.call);
    report_.settings["precision"] = name_of(file.allowed_precision());
    report_.notes.insert(report_.notes.begin(), diagnosis.notes.begin(), diagnosis.notes.end());
    report_.notes.insert(report_.notes.begin(), file.notes.begin(), file.notes.end());
    report_.add(std::move(diagnosis.report));
    return output.emit(std::move(report_));
  }

 private:
  CaseFile read(const FoundCall& call) try {
    settings_.results = !arguments_.has(kImpl);
    Bound bound = bind_dump(call.dump, settings_);
    broken_gradients_ = drop_orphan_gradients(bound);
    CaseFile file = assemble_case(bound);
    inferred_ = flags_shown_by_output(file);
    const auto is_stated = [&](const std::string& flag) { return bound.contents.metadata.contains(flag); };
    if (std::ranges::any_of(inferred_, is_stated)) inferred_.clear();
    for (const std::string& flag : inferred_) file.call = file.call.with_option(flag, "true");
    return file;
  } catch (const InputError& error) {
    throw error.within(call.name());
  }

  // A kernel that did this unasked would be wrong, so nothing passes until the user has confirmed it.
  void state_inference(const Operator& op, CaseReport& found) {
    report_.incomplete =
        fmt::format("the file does not state {}; confirm with the replay command", join_words(inferred_));
    found.message = fmt::format(
        "the stored {} shows that the kernel {}, which the file does not say, so it is read that way{}{}",
        op.outputs.front().name, describe_flags(op, inferred_), found.message.empty() ? "" : "; ",
        found.message);
  }

  Rerun refresh(CaseFile& file, const std::string& name) const {
    Rerun answer = rerun(*implementation_, file.call, name);
    file.results = answer.run.results;
    if (answer.answered && !settings_.set.contains("precision")) file.precision = answer.run.precision;
    return answer;
  }

  // A kernel that crashes or writes astray on valid inputs is wrong, whatever its values are.
  Diagnosis examine(CaseFile& file, const std::string& name) {
    if (!arguments_.has(kImpl)) return diagnose(file, name);
    implementation_ =
        open_implementation(arguments_.text(kImpl), worker_settings(arguments_, {file.call.op().name}));
    describe_implementation(*implementation_, report_);
    Rerun answer = refresh(file, name);
    if (is_failure(answer.report.status) && !domain_error(file.call))
      return {Culprit::kernel, std::move(answer.report)};
    if (!answer.answered) report_.notes.push_back("the kernel gave no results: " + answer.run.message);
    if (!answer.run.missing.empty())
      report_.incomplete = "the kernel did not return " + join_words(answer.run.missing);
    return diagnose(file, name);
  }

  void add_profile(const CaseFile& file, Diagnosis& diagnosis) {
    if (diagnosis.at.head < 0 || diagnosis.at.sequence < 0) return;
    const bool replay = diagnosis.culprit != Culprit::inputs && diagnosis.culprit != Culprit::recurrence;
    Profile found = profile(file, diagnosis.at, replay);
    report_.tables = std::move(found.tables);
    report_.plots = std::move(found.plots);
    if (diagnosis.culprit == Culprit::precision && !found.remedy.empty())
      diagnosis.report.fix += "; " + found.remedy;
  }

  void write_cut(const CaseFile& file, const Diagnosis& diagnosis, const std::string& origin) {
    const Refresh again = [&](CaseFile& part) { return refresh(part, "").answered; };
    std::optional<CaseFile> part = cut_down(file, diagnosis, implementation_ ? again : nullptr);
    if (!part) {
      report_.notes.push_back(
          fmt::format("{} was not written: no part of the call shows a fault by itself", cut_));
      return;
    }
    part->metadata[kCutFromKey] = origin;
    write_case_file(cut_, *part);
    report_.settings["cut"] =
        fmt::format("{} holds {}, and gets the same diagnosis", cut_, part->metadata.at("cut"));
  }

  const Arguments& arguments_;
  const std::string cut_ = arguments_.text(kCut);
  BindSettings settings_ = bind_settings(arguments_);
  std::unique_ptr<Implementation> implementation_;
  std::vector<std::string> broken_gradients_;
  std::vector<std::string> inferred_;  // flags that the dump leaves out, and its output shows
  Report report_ = start_report("diagnose");
};

const Command diagnose_command(
    "diagnose", 71, "Say why a dumped step went wrong.",
    {dump_flags("A dump or a case file of one call. Its inputs are enough."),
     {kImpl.with_help("Run this kernel on the inputs, in place of any stored results."), kNames, kDeclare,
      kCut},
     output_flags()},
    [](const Arguments& arguments) { return Diagnose(arguments).run(); });

}  // namespace
}  // namespace fla_verify::cli
