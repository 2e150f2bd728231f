#include "verify/diagnose/compare.h"

#include "verify/check/causes.h"
#include "verify/check/where.h"
#include "verify/conventions/files.h"
#include "verify/conventions/search.h"
#include "verify/tolerance/envelope.h"

namespace fla_verify {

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
  return report;
}

}  // namespace fla_verify
