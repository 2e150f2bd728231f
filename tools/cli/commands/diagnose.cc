#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "reference/core/domain.h"
#include "tools/cli/dumps.h"
#include "tools/cli/kernel_flags.h"
#include "tools/cli/output.h"
#include "verify/explain/diagnose/compare.h"
#include "verify/explain/diagnose/diagnosis.h"
#include "verify/explain/diagnose/inspection.h"
#include "verify/explain/diagnose/profile.h"
#include "verify/explain/diagnose/rerun.h"
#include "verify/explain/diagnose/unstated.h"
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
  if (!has_content(path)) return "";
  std::string foreign = fmt::format("was not cut from '{}'", origin_of(call));
  try {
    Metadata earlier = list_safetensors(Source::of_file(path)).values;
    return earlier[kCutFromKey] == origin_of(call) ? "" : foreign;
  } catch (const InputError&) {
    return foreign;
  }
}

class Diagnose : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("FILE", paths_, "A dump or a case file of one call. Its inputs are enough.");
    flags.require("FILE");
    flags.add("--impl", implementation_name_,
              "Run this kernel on the inputs, in place of any stored results.");
    flags.add("--cut", cut_, "Write a small case file with the same diagnosis here.");
    declarations_.declare(flags);
    dumps_.declare(flags);
    output_.declare(flags);
  }

  int run() override {
    const FoundCall call = dumps_.find_one(paths_);
    output_.check({paths_of({call}), {implementation_name_}}, cut_);
    output_.refuse_loss("--cut", cut_, loss_by_cut(cut_, call));
    report_ = start_report("diagnose");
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

    std::vector<std::string> more = declarations_.arguments();
    if (implementation_) more.insert(more.begin(), {"--impl", implementation_name_});
    for (const std::string& flag : inferred_) more.insert(more.end(), {"--set", flag + "=true"});
    diagnosis.report.replay = dumps_.replay("diagnose", call, more);
    if (!inferred_.empty()) state_inference(file.call.op(), diagnosis.report);
    report_.diagnosis = name_of(diagnosis.culprit);
    report_.headline = headline_of(diagnosis.culprit);
    report_.operators = {file.call.op().name};
    report_.settings["call"] = describe_call(file.call);
    report_.settings["precision"] = name_of(file.allowed_precision());
    report_.notes.insert(report_.notes.begin(), diagnosis.notes.begin(), diagnosis.notes.end());
    report_.notes.insert(report_.notes.begin(), file.notes.begin(), file.notes.end());
    report_.add(std::move(diagnosis.report));
    return output_.emit(std::move(report_));
  }

 private:
  CaseFile read(const FoundCall& call) {
    BindSettings settings = dumps_.settings();
    settings.results = implementation_name_.empty();
    try {
      Bound bound = bind_dump(call.dump, settings);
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
    if (answer.answered && !dumps_.settings().set.contains("precision"))
      file.precision = answer.run.precision;
    return answer;
  }

  // A kernel that crashes or writes astray on valid inputs is wrong, whatever its values are.
  Diagnosis examine(CaseFile& file, const std::string& name) {
    if (implementation_name_.empty()) return diagnose(file, name);
    implementation_ = open_implementation(
        implementation_name_, {.operators = {file.call.op().name}, .declarations = declarations_.texts()});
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

  std::vector<std::string> paths_;
  std::string implementation_name_, cut_;
  DeclarationFlags declarations_;
  DumpFlags dumps_;
  Output output_;

  std::unique_ptr<Implementation> implementation_;
  std::vector<std::string> broken_gradients_;
  std::vector<std::string> inferred_;  // flags that the dump leaves out, and its output shows
  Report report_;
};

const Registration<Diagnose> registration("diagnose", 71, "Say why a dumped step went wrong.");

}  // namespace
}  // namespace fla_verify::cli
