#include "verify/check/checker/configurations.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

std::string kernel_of(const std::string& configuration) {
  return configuration.substr(0, configuration.find(':'));
}

CaseReport check_under(const std::string& autotune, Implementation& implementation, const Case& c,
                       CheckSettings settings) {
  settings.autotune = autotune;
  CaseReport report = check_case(implementation, c, settings).front();
  if (is_failure(report.status)) report.configuration = autotune;
  return report;
}

}  // namespace

std::vector<CaseReport> check_configurations(Implementation& implementation, const Case& c,
                                             const CheckSettings& settings) {
  std::vector<CaseReport> reports, failures;
  for (CaseReport& report : check_case(implementation, c, settings)) {
    if (is_failure(report.status) && implementation.info().autotunes)
      report.configuration = settings.autotune == kEach ? kFirst : settings.autotune;
    if (settings.autotune == kEach && report.status == Status::pass) {
      CheckSettings one = settings;
      one.variant = report.variant;
      for (const std::string& other : report.other_configurations) {
        CaseReport under = check_under(other, implementation, Case::parse(report.name), one);
        if (is_conclusive(under.status) && contains(under.configurations, other))
          report.configurations.push_back(other);
        if (is_failure(under.status)) failures.push_back(std::move(under));
      }
    }
    reports.push_back(std::move(report));
  }
  append(reports, failures);
  return reports;
}

std::string configuration_at_fault(Implementation& implementation, const Case& c,
                                   const CheckSettings& settings, const CaseReport& failure) {
  if (!implementation.info().autotunes || names_configuration(failure.configuration))
    return failure.configuration;
  CheckSettings one = settings;
  one.variant = failure.variant;
  one.laws =
      failure.findings.empty() && !failure.tensors.empty() ? std::vector<std::string>() : failure.checks;
  const auto under = [&](const std::string& autotune) {
    return check_under(autotune, implementation, c, one);
  };

  // If the first ones pass, the fault is in one that was taken. A crash has left no list of those.
  const CaseReport first = under(kFirst);
  if (first.status == Status::pass) {
    for (const std::string& other : first.other_configurations) {
      const bool suspect = failure.configurations.empty() || contains(failure.configurations, other);
      if (suspect && is_failure(under(other).status)) return other;
    }
  } else if (is_failure(first.status)) {
    for (const std::string& own : first.configurations) {
      const std::string* other = find_in(first.other_configurations, kernel_of(own), kernel_of);
      if (other != nullptr && under(*other).status == Status::pass) return own;
    }
  }
  return failure.configuration;
}

void state_configurations(const std::string& autotune, Report& report) {
  std::set<std::string> judged, all, kernels;
  for (const CaseReport& c : report.cases) {
    if (!is_conclusive(c.status)) continue;
    judged.insert(c.configurations.begin(), c.configurations.end());
    if (names_configuration(c.configuration)) judged.insert(c.configuration);
    all.insert(c.other_configurations.begin(), c.other_configurations.end());
  }
  all.insert(judged.begin(), judged.end());
  for (const std::string& configuration : all) kernels.insert(kernel_of(configuration));

  if (names_configuration(autotune) && !judged.contains(autotune)) {
    report.unverified.push_back(
        fmt::format("no judged case ran the configuration '{}'; write it as a report does{}", autotune,
                    all.empty() ? "" : fmt::format(", as in '{}'", *all.begin())));
  } else if (!all.empty()) {
    report.notes.push_back(fmt::format(
        "Judged {} of the {} of {}.{}", judged.size(), counted(std::ssize(all), "configuration"),
        counted(std::ssize(kernels), "autotuned kernel"),
        autotune != kEach
            ? " --autotune each judges every one on every case."
            : (judged == all ? "" : " The others cannot run on this device, or only met failing cases.")));
  } else if (autotune == kEach) {
    report.notes.emplace_back("--autotune had no effect: no Triton kernel with several configurations ran.");
  }
}

}  // namespace fla_verify
