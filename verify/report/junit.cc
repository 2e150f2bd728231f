#include <fmt/format.h>

#include <map>

#include "verify/report/formats.h"
#include "verify/report/terminal.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

std::string attribute(std::string_view text) { return escape_markup(printable(text)); }

struct Suite {
  std::string body;
  std::map<std::string, int64_t> outcomes;  // by JUnit's element; the empty name counts passes

  void add(const std::string& suite, const std::string& name, const std::string& outcome,
           const std::string& message, const std::string& details) {
    ++outcomes[outcome];
    body += fmt::format(R"(    <testcase classname="{}" name="{}")", attribute(suite), attribute(name));
    if (outcome.empty()) {
      body += "/>\n";
      return;
    }
    body += fmt::format(">\n      <{0} message=\"{1}\">{2}</{0}>\n    </testcase>\n", outcome,
                        attribute(message), escape_markup(details));
  }
};

std::string counts(std::map<std::string, int64_t> outcomes) {
  const int64_t tests = outcomes[""] + outcomes["failure"] + outcomes["error"] + outcomes["skipped"];
  return fmt::format(R"(tests="{}" failures="{}" errors="{}")", tests, outcomes["failure"],
                     outcomes["error"]);
}

std::string outcome_of(const CaseReport& c) {
  if (c.status == Status::pass) return "";
  if (c.known || !is_failure(c.status)) return "skipped";
  return c.status == Status::fail ? "failure" : "error";
}

std::string properties(const Report& report) {
  std::map<std::string, std::string> all = report.environment;
  all.insert(report.settings.begin(), report.settings.end());
  if (!report.implementation.empty()) all["implementation"] = report.implementation;
  all["verdict"] = fmt::format("{}  {}", verdict_label(report.verdict()), conclusion(report));
  std::string text = "    <properties>\n";
  for (const auto& [name, value] : all) {
    text += fmt::format("      <property name=\"{}\" value=\"{}\"/>\n", attribute(name), attribute(value));
  }
  return text + "    </properties>\n";
}

// One kernel's rows of a table.
std::string printed(const std::string& kernel, Table table) {
  std::erase_if(table.rows, [&](const std::vector<std::string>& row) { return row.front() != kernel; });
  return table.rows.empty()
             ? ""
             : fmt::format("    <system-out>{}</system-out>\n", escape_markup(to_terminal(table)));
}

}  // namespace

std::string to_junit(const Report& report) {
  std::map<std::string, Suite> suites;
  for (const CaseReport& c : report.cases) {
    const std::string suite = kernel_name(c), outcome = outcome_of(c);
    const std::string message =
        outcome.empty() ? "" : fmt::format("{}: {}", status_label(c), describe_case(c));
    suites[suite].add(suite, c.name, outcome, message, is_failure(c.status) ? to_terminal(Fault{&c}) : "");
  }
  if (report.verdict() == Verdict::inconclusive) {
    suites["fla-verify"].add("fla-verify", "verified", "error", conclusion(report),
                             to_terminal(unjudged(report)));
  }

  const Table accuracy = accuracy_table(report);
  std::string body;
  std::map<std::string, int64_t> totals;
  const std::string shared = properties(report);
  for (auto& [name, suite] : suites) {
    for (const auto& [outcome, count] : suite.outcomes) totals[outcome] += count;
    // Jenkins' schema allows the count of skips here, but not on <testsuites>.
    body += fmt::format("  <testsuite name=\"{}\" {} skipped=\"{}\">\n{}{}{}  </testsuite>\n",
                        attribute(name), counts(suite.outcomes), suite.outcomes["skipped"], shared,
                        suite.body, printed(name, accuracy));
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"fla-verify {}\" {} time=\"{:.3f}\">\n{}"
      "</testsuites>\n",
      attribute(report.command), counts(totals), report.seconds, body);
}

}  // namespace fla_verify
