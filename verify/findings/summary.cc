#include "verify/findings/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "reference/tensor/dtype.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr std::size_t kReasonsShown = 12;
constexpr const char* kNothing = "-";

std::vector<std::string> names_with(const CaseReport& c, Status status) {
  std::vector<std::string> names;
  for (const TensorVerdict& tensor : c.tensors) {
    if (tensor.status == status) names.push_back(tensor.name);
  }
  return names;
}

// "dq and dk pass", or nothing if there are no names.
void add_clause(std::vector<std::string>& clauses, const std::vector<std::string>& names,
                std::string_view one, std::string_view many) {
  if (!names.empty())
    clauses.push_back(fmt::format("{} {}", join_words(names), names.size() == 1 ? one : many));
}

std::string describe_failure(const TensorVerdict& tensor) {
  if (tensor.ratio && std::isfinite(*tensor.ratio)) {
    return fmt::format("{} is {}× over its limit", tensor.name, format_ratio(*tensor.ratio));
  }
  if (tensor.test == "finite") return tensor.name + " is not finite";
  return tensor.name + " is wrong";
}

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

// The share of rows that would have failed had they been zeroed.
struct Strength {
  double rows = 0, blind = 0;

  void add(const TensorVerdict& tensor) {
    rows += static_cast<double>(tensor.rows);
    blind += tensor.blind_share * static_cast<double>(tensor.rows);
  }
  double share() const { return rows > 0 ? 1 - blind / rows : 1; }
};

struct Tally {
  int64_t passed = 0, failed = 0, skipped = 0, inconclusive = 0;
  const TensorVerdict* closest = nullptr;
  Strength overall;
  std::map<std::string, Strength> by_tensor;

  void add(const CaseReport& c) {
    failed += is_failure(c.status);
    skipped += c.status == Status::skipped;
    inconclusive += c.status == Status::inconclusive;
    if (c.status != Status::pass) return;
    ++passed;
    for (const TensorVerdict& tensor : c.tensors) {
      if (tensor.status != Status::pass) continue;
      if (tensor.ratio && (closest == nullptr || *tensor.ratio > *closest->ratio)) closest = &tensor;
      overall.add(tensor);
      by_tensor[tensor.name].add(tensor);
    }
  }

  std::string worst_ratio() const {
    return closest == nullptr ? kNothing
                              : fmt::format("{} ({})", format_ratio(*closest->ratio), closest->name);
  }

  std::string strength() const {
    if (!(overall.rows > 0)) return kNothing;
    const auto& [name, weakest] =
        *std::ranges::min_element(by_tensor, {}, [](const auto& entry) { return entry.second.share(); });
    if (by_tensor.size() == 1 || weakest.share() >= 1) return format_share(overall.share());
    return fmt::format("{} ({} {})", format_share(overall.share()), name, format_share(weakest.share()));
  }
};

// A variant's skip says nothing if another one ran the case, and a case that all of them skip counts once.
std::vector<const CaseReport*> telling_reports(const Report& report) {
  std::vector<const CaseReport*> telling;
  for (const std::span<const CaseReport> variants : by_case(report.cases)) {
    const size_t before = telling.size();
    for (const CaseReport& c : variants) {
      if (c.status != Status::skipped || c.not_run) telling.push_back(&c);
    }
    if (telling.size() == before) telling.push_back(&variants.back());
  }
  return telling;
}

std::string describe_check(const Finding& finding) {
  if (finding.check == "error") return "the call ended in an error";
  if (finding.check == "missing") return "the kernel did not return " + finding.tensor;
  if (finding.check == "memory") return "the kernel used memory that is not its own";
  if (finding.check == "repeatability") return "the same call gave another result when it was repeated";
  if (finding.check == "copies") return "the result is wrong when the call has very many sequences";
  return fmt::format("a call that must give the same result gave a wrong one (the law {})", finding.check);
}

std::string format_error(double error) { return error == 0 ? "0" : fmt::format("{:.2g}", error); }

// "o 0.31, dq 0.2"
std::string relative_errors(const CaseReport& c) {
  std::vector<std::string> parts;
  for (const TensorVerdict& t : c.tensors) {
    if (t.status != Status::skipped && t.relative_error > 0)
      parts.push_back(t.name + " " + format_error(t.relative_error));
  }
  return parts.empty() ? "" : fmt::format("{} (RMS error over RMS value)", fmt::join(parts, ", "));
}

// The passes of one kernel that were allowed one precision's rounding.
struct Accuracy {
  std::vector<std::string> results;                   // in the operator's order
  std::map<std::string, std::vector<double>> errors;  // by result
  std::optional<Precision> met;                       // by all of them

  void add(const TensorVerdict& tensor) {
    add_new(results, tensor.name);
    errors[tensor.name].push_back(tensor.relative_error);
    met = std::max(met, parse_precision(tensor.precision_met));
  }

  std::string medians() {
    std::vector<std::string> parts;
    for (const std::string& name : results) {
      std::vector<double>& values = errors[name];
      std::ranges::nth_element(values, values.begin() + std::ssize(values) / 2);
      parts.push_back(name + " " + format_error(values[values.size() / 2]));
    }
    return joined(parts, ", ");
  }
};

}  // namespace

std::vector<Fault> faults_of(const Report& report) {
  std::vector<Fault> faults;
  std::map<std::pair<std::string_view, bool>, std::size_t> by_signature;
  for (const CaseReport& c : report.cases) {
    if (!is_failure(c.status) && report.diagnosis.empty()) continue;
    const auto [entry, is_new] = by_signature.try_emplace({c.signature, c.known}, faults.size());
    if (is_new || c.signature.empty()) {
      faults.push_back({&c});
      continue;
    }
    Fault& fault = faults[entry->second];
    ++fault.repeats;
    if (fault.first->duplicate && !c.duplicate) fault.first = &c;  // the one that was shrunk
  }
  std::ranges::stable_partition(faults, [](const Fault& fault) { return !fault.first->known; });
  return faults;
}

std::string kernel_name(const CaseReport& c) {
  return c.variant.empty() ? c.op : fmt::format("{} ({})", c.op, c.variant);
}

std::string status_label(const CaseReport& c) {
  std::string label(c.known && is_failure(c.status) ? "known" : name_of(c.status));
  for (char& letter : label) letter = static_cast<char>(std::toupper(letter));
  return label;
}

std::string verdict_label(Verdict verdict) {
  return verdict == Verdict::pass ? "PASS" : verdict == Verdict::fail ? "FAIL" : "NOT VERIFIED";
}

std::string describe_location(const Location& at) {
  std::vector<std::string> parts;
  for (const auto& [axis, index] : {std::pair("sequence", at.sequence),
                                    {"head", at.head},
                                    {"token", at.token},
                                    {"row", at.row},
                                    {"channel", at.channel}}) {
    if (index >= 0) parts.push_back(fmt::format("{} {}", axis, index));
  }
  return joined(parts, ", ");
}

std::string describe_case(const CaseReport& c) {
  std::vector<std::string> clauses;
  if (!c.message.empty()) clauses.push_back(first_line(c.message));
  std::vector<std::string> failing = names_with(c, Status::fail);
  if (!failing.empty()) {
    clauses.push_back(describe_failure(*c.worst_tensor()));
    std::erase(failing, c.worst_tensor()->name);
    add_clause(clauses, failing, "fails too", "fail too");
  }
  if (clauses.empty() && !c.findings.empty()) clauses.push_back(describe_check(c.findings.front()));
  add_clause(clauses, names_with(c, Status::pass), "passes", "pass");
  add_clause(clauses, names_with(c, Status::inconclusive), "is inconclusive", "are inconclusive");
  return clauses.empty() ? std::string(name_of(c.status)) : joined(clauses, "; ");
}

Facts facts_of(const Fault& fault) {
  const CaseReport& c = *fault.first;
  const TensorVerdict* worst = c.worst_tensor();
  const bool located = c.where.empty() && worst != nullptr && worst->first;
  Facts facts = {{"case", c.name}, {"shrunk", c.shrunk == c.name ? "" : c.shrunk}};
  for (const std::string& line : c.after) facts.emplace_back("after", line);
  facts.emplace_back("where", located ? "first at " + describe_location(*worst->first) : c.where);
  for (const TensorVerdict& tensor : c.tensors) {
    if (tensor.status == Status::fail && tensor.note != c.cause) facts.emplace_back(tensor.name, tensor.note);
  }
  for (const Finding& finding : c.findings)
    facts.emplace_back(finding.check,
                       (finding.tensor.empty() ? "" : finding.tensor + ": ") + finding.message);
  facts.emplace_back("off by", relative_errors(c));
  facts.emplace_back("only in", names_configuration(c.configuration) ? c.configuration : "");
  facts.emplace_back("needs", c.needs);
  facts.emplace_back("cause", c.cause);
  facts.emplace_back("fix", c.fix);
  facts.emplace_back("message", first_line(c.message) == c.message ? "" : c.message);
  facts.emplace_back("printed", c.printed);
  facts.emplace_back("also",
                     fault.repeats == 0 ? "" : counted(fault.repeats, "more case") + " with this fault");
  facts.emplace_back("replay", c.replay);
  std::erase_if(facts, [](const auto& fact) { return fact.second.empty(); });
  return facts;
}

std::string what_ran(const Report& report) {
  if (report.implementation.empty()) return "";
  const auto value = [&](const char* key) {
    return report.environment.contains(key) ? report.environment.at(key) : "";
  };
  const bool on_cpu = value("device") == "CPU" && !value("cpu").empty();
  std::string text = report.implementation;
  if (!value("device").empty())
    text += " on " + (on_cpu ? "the CPU (" + value("cpu") + ")" : value("device"));
  if (!value("versions").empty()) text += "; " + value("versions");
  return text;
}

Table summary_table(const Report& report) {
  if (!report.diagnosis.empty()) return {};
  std::map<std::string, Tally> tallies;
  for (const CaseReport& c : report.cases) tallies[kernel_name(c)].add(c);
  for (const std::string& op : report.operators) {
    if (!contains(report.cases, op, &CaseReport::op)) tallies.try_emplace(op);
  }
  Table table = {.title = "Summary",
                 .caption =
                     "Error / limit is the closest that a passing result came to failing, which it does "
                     "above 1. Zeroed rows caught is the share of result rows that would have failed had the "
                     "kernel written zeros there. The weakest result is in brackets.",
                 .columns = {"operator", "pass", "fail", "skipped", "inconclusive", "error / limit",
                             "zeroed rows caught"}};
  for (const auto& [name, tally] : tallies) {
    table.rows.push_back({name, with_commas(tally.passed), with_commas(tally.failed),
                          with_commas(tally.skipped), with_commas(tally.inconclusive), tally.worst_ratio(),
                          tally.strength()});
  }
  return table;
}

Table accuracy_table(const Report& report) {
  if (!report.diagnosis.empty()) return {};
  std::map<std::pair<std::string, std::string>, Accuracy> groups;
  for (const CaseReport& c : report.cases) {
    for (const TensorVerdict& tensor : c.tensors) {
      if (c.status == Status::pass && tensor.status == Status::pass)
        groups[{kernel_name(c), c.precision}].add(tensor);
    }
  }
  Table table = {
      .title = "Accuracy of the passes",
      .caption =
          "Each was allowed the rounding of one precision, and would pass under every precision down to "
          "the finest met. Relative error is RMS error over RMS value, in the median case.",
      .columns = {"operator", "allowed", "finest met", "relative error"}};
  for (auto& [key, group] : groups) {
    table.rows.push_back(
        {key.first, key.second, group.met ? std::string(name_of(*group.met)) : kNothing, group.medians()});
  }
  return table;
}

Facts unjudged(const Report& report) {
  struct Open {
    std::vector<const CaseReport*> cases;
    std::vector<std::string> results;  // none if it is the whole case
  };
  std::map<std::tuple<std::string, std::string, std::string>, Open> reasons;  // by label, kernel and reason
  for (const CaseReport* c : telling_reports(report)) {
    const auto add = [&](std::string_view label, const std::string& reason, const std::string& result) {
      Open& open = reasons[{std::string(label), kernel_name(*c), reason}];
      if (open.cases.empty() || open.cases.back() != c) open.cases.push_back(c);
      if (!result.empty()) add_new(open.results, result);
    };
    const bool explained = !is_conclusive(c->status) && !c->message.empty();
    if (explained) add(name_of(c->status), first_line(c->message), "");
    for (const TensorVerdict& t : c->tensors) {
      if (!is_conclusive(t.status) && !(explained && t.status == c->status))
        add(t.status == Status::skipped ? "not judged" : "inconclusive", t.note, t.name);
    }
  }
  auto order = mapped(reasons, [](const auto& entry) { return &entry; });
  std::ranges::stable_sort(order, std::greater(),
                           [](const auto* entry) { return entry->second.cases.size(); });
  Facts facts;
  for (const auto* entry : first_n(order, kReasonsShown)) {
    const auto& [label, kernel, reason] = entry->first;
    const auto& [cases, results] = entry->second;
    std::vector<std::string> parts{kernel, join_words(results), reason};
    std::erase(parts, "");
    const std::string which = cases.size() == 1 ? cases.front()->name : counted(std::ssize(cases), "case");
    facts.emplace_back(label, fmt::format("{} ({})", fmt::join(parts, ": "), which));
  }
  if (order.size() > kReasonsShown) {
    facts.emplace_back("and",
                       counted(std::ssize(order) - kReasonsShown, "more reason") + ", which --json lists");
  }
  return facts;
}

Facts scope_facts(const Report& report) {
  Facts facts;
  for (const std::string& op : report.operators) {
    if (report.operators.size() > 1 && report.scope.contains(op))
      facts.emplace_back("scope", verdict_scope(report, op));
  }
  return facts;
}

Facts closing_facts(const Report& report) {
  Facts facts = report.diagnosis.empty() ? unjudged(report) : Facts();
  append(facts, scope_facts(report));
  append(facts, batch_invariance_facts(report));
  for (const std::string& note : report.notes) facts.emplace_back("note", note);
  if (!report.implementation.empty()) facts.emplace_back("ran", what_ran(report));
  append(facts, report.settings);
  return facts;
}

Table tensor_table(const CaseReport& c) {
  Table table = {.columns = {"result", "status", "error / limit", "zeroed rows caught", "relative error",
                             "finest precision met", "first failing row", "note"}};
  for (const TensorVerdict& t : c.tensors) {
    const bool judged = t.status != Status::skipped;
    table.rows.push_back(
        {t.name, std::string(name_of(t.status)),
         t.ratio || t.status == Status::fail ? format_ratio(severity(t)) : kNothing,
         t.status == Status::pass ? format_share(1 - t.blind_share) : kNothing,
         judged && std::isfinite(t.relative_error) ? fmt::format("{:.2g}", t.relative_error) : kNothing,
         t.precision_met.empty() ? kNothing : t.precision_met, t.first ? describe_location(*t.first) : "",
         t.note});
  }
  const auto ends_blank = [](const std::vector<std::string>& row) { return row.back().empty(); };
  while (!table.rows.empty() && std::ranges::all_of(table.rows, ends_blank)) {
    table.columns.pop_back();
    for (std::vector<std::string>& row : table.rows) row.pop_back();
  }
  return table;
}

}  // namespace fla_verify
