#include "verify/report/terminal.h"

#include <fmt/color.h>
#include <fmt/format.h>

#include <algorithm>

#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr std::size_t kFaultsPrinted = 25;
constexpr std::size_t kLinesShown = 12;  // of one fact, such as what a worker printed

std::string painted(const std::string& label, Verdict verdict, bool colour) {
  if (!colour) return label;
  const fmt::terminal_color hue = verdict == Verdict::pass   ? fmt::terminal_color::green
                                  : verdict == Verdict::fail ? fmt::terminal_color::red
                                                             : fmt::terminal_color::yellow;
  return fmt::format(fmt::fg(hue) | fmt::emphasis::bold, "{}", label);
}

std::string padded(std::string_view text, std::size_t width) {
  return std::string(text).append(width - std::min(width, display_width(text)), ' ');
}

// Indented, and broken at spaces.
std::string paragraph(std::string_view text) {
  constexpr std::size_t kWidth = 110;
  std::string lines;
  while (!text.empty()) {
    const std::size_t end =
        text.size() <= kWidth ? text.size() : std::min(text.rfind(' ', kWidth), text.size());
    lines += fmt::format("  {}\n", text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return lines;
}

std::string faults_section(const Report& report, bool colour) {
  const std::vector<Fault> faults = faults_of(report);
  std::string text;
  for (const Fault& fault : first_n(faults, kFaultsPrinted)) text += to_terminal(fault, colour) + "\n";
  if (faults.size() > kFaultsPrinted) {
    text += fmt::format("… and {}, which --json lists.\n\n",
                        counted(std::ssize(faults) - kFaultsPrinted, "more fault"));
  }
  return text;
}

// A diagnosis is read from the top.
std::string diagnosis_text(const Report& report, bool colour) {
  std::string text =
      fmt::format("{}  {}\n", painted("DIAGNOSIS", report.verdict(), colour), printable(report.headline));
  for (const Fault& fault : faults_of(report)) {
    Facts facts = facts_of(fault);
    facts.insert(facts.begin(), {"found", describe_case(*fault.first)});
    text += to_terminal(facts);
  }
  for (const Table& table : report.tables) text += "\n" + to_terminal(table);
  const Facts facts = closing_facts(report);
  return facts.empty() ? text : text + "\n" + to_terminal(facts);
}

}  // namespace

std::string to_terminal(const Facts& facts) {
  std::size_t width = 6;
  for (const auto& [label, value] : facts) width = std::max(width, display_width(printable(label)));
  std::string text;
  for (const auto& [label, value] : facts) {
    std::vector<std::string> lines = split_lines(printable(value, /*keep_newlines=*/true));
    if (lines.size() > kLinesShown) {
      lines.erase(lines.begin() + 2, lines.end() - (kLinesShown - 2));
      lines[1] = "…";
    }
    std::string lead = printable(label);
    for (const std::string& line : lines) {
      text += fmt::format("  {}  {}\n", padded(lead, width), line);
      lead.clear();
    }
  }
  return text;
}

std::string to_terminal(const Fault& fault, bool colour) {
  const CaseReport& c = *fault.first;
  return fmt::format("{}  {}  {}\n{}",
                     painted(status_label(c), c.known ? Verdict::inconclusive : Verdict::fail, colour),
                     printable(kernel_name(c)), printable(describe_case(c)), to_terminal(facts_of(fault)));
}

std::string to_terminal(const Table& table) {
  std::vector<std::vector<std::string>> rows = {table.columns};
  append(rows, table.rows);
  std::vector<std::size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      widths[i] = std::max(widths[i], display_width(row[i]));
    }
  }
  std::string text = table.title.empty() ? "" : printable(table.title) + "\n";
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += "  " + padded(row[i], widths[i]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text + paragraph(printable(table.caption));
}

std::string to_terminal(const Report& report, bool colour) {
  if (!report.diagnosis.empty()) return diagnosis_text(report, colour);
  std::string text = faults_section(report, colour);
  for (const Table& table : report.tables) text += to_terminal(table) + "\n";
  for (const Table& table : {summary_table(report), accuracy_table(report)}) {
    if (!table.rows.empty()) text += to_terminal(table) + "\n";
  }
  if (const Facts facts = closing_facts(report); !facts.empty()) text += to_terminal(facts) + "\n";

  const Verdict verdict = report.verdict();
  text +=
      fmt::format("{}  {}", painted(verdict_label(verdict), verdict, colour), printable(conclusion(report)));
  return text + (report.seconds >= 0.05 ? fmt::format(" ({:.1f} s)\n", report.seconds) : "\n");
}

}  // namespace fla_verify
