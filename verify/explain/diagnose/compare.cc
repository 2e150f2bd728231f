#include "verify/explain/diagnose/compare.h"

#include <fmt/format.h>

#include "verify/explain/causes.h"
#include "verify/explain/search.h"
#include "verify/explain/where.h"
#include "verify/formats/files/case_file.h"
#include "verify/judge/tolerance/envelope.h"

namespace fla_verify {
namespace {

// A dump seldom says that its fp32 inputs went through tensor cores, or were cast after they were saved.
std::string coarser_precision(const Call& call, const Candidate& failing) {
  std::vector<Candidate> coarser;
  for (const Precision precision : {Precision::fp32, Precision::tf32, Precision::bf16}) {
    if (precision > failing.precision && failing.precision < Precision::fp16)
      coarser.push_back({failing.results, precision});
  }
  if (coarser.empty()) return "";
  const std::vector<std::vector<TensorVerdict>> verdicts = judge(call, coarser);
  for (std::size_t i = 0; i < coarser.size(); ++i) {
    if (combined_status(verdicts[i]) != Status::pass) continue;
    return fmt::format(
        "it passes with --precision {}, so this may be rounding; state the precision that the kernel is "
        "meant to have",
        name_of(coarser[i].precision));
  }
  return "";
}

}  // namespace

CaseReport blank_report(const Call& call, const std::string& name) {
  CaseReport report = {.name = name, .op = call.op().name};
  for (const Sequence& sequence : call.sequences()) {
    report.sequence_starts.push_back(sequence.batch * call.size("T") + sequence.begin);
  }
  return report;
}

std::vector<std::string> missing_results(const CaseFile& file, bool needs_all) {
  std::vector<std::string> all, main_gradients;
  bool has_gradient = false;
  for (const Field& field : file.call.results()) {
    const bool given = file.results.contains(field.name), gradient = field.kind == Field::Kind::gradient;
    has_gradient |= given && gradient;
    if (!given) all.push_back(field.name);
    if (!given && gradient && field.input->presence == Presence::required)
      main_gradients.push_back(field.name);
  }
  if (needs_all) return all;
  std::vector<std::string> missing = has_gradient ? std::vector<std::string>() : main_gradients;
  const std::string& output = file.call.results().front().name;
  const bool whole_backward = has_gradient && main_gradients.empty();
  if (!file.results.contains(output) && !whole_backward) missing.insert(missing.begin(), output);
  return missing;
}

CaseReport compare_results(const CaseFile& file, const std::string& name) {
  CaseReport report = blank_report(file.call, name);
  report.precision = name_of(file.allowed_precision());
  if (file.results.empty()) {
    for (const Field& field : file.call.results())
      report.tensors.push_back({.name = field.name, .note = "not given"});
    report.message = "the file holds no results";
    return report;
  }
  const Candidate candidate = {file.results, file.allowed_precision()};
  report.tensors = judge(file.call, candidate);
  report.status = combined_status(report.tensors);
  report.where = describe_where(file.call, report.tensors);
  report.cause = find_cause(file.call, candidate, report.tensors);
  if (report.status != Status::fail) return report;
  const Convention tried = convention_of(file.metadata);
  if (const auto fitting = fitting_convention(file.call, candidate, tried)) {
    report.cause = with_convention(report.cause, *fitting, tried);
  }
  if (report.cause.empty()) report.cause = coarser_precision(file.call, candidate);
  return report;
}

Rerun rerun(Implementation& implementation, const Call& call, const std::string& name) {
  Rerun result = {blank_report(call, name), implementation.run(call, {})};
  const bool forward_only = result.run.outcome == Run::Outcome::unsupported && call.backward();
  if (forward_only) result.run = implementation.run(call.forward_only(), {});
  result.report.variant = result.run.variant;
  result.answered = record_outcome(forward_only ? call.forward_only() : call, result.run, result.report);
  return result;
}

}  // namespace fla_verify
