#include <fmt/format.h>

#include "verify/report/formats.h"
#include "verify/report/terminal.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr std::size_t kFaultsSummarised = 10;
constexpr std::size_t kRowsShown = 200;

// Text that makes no markup, link, table cell or formula.
std::string escaped(std::string_view text) {
  constexpr std::string_view kActive = "\\`*_[]<>|~&#!$@";
  const std::string plain = printable(text);
  const auto in_word = [&](std::size_t at) {
    return at < plain.size() && std::isalnum(plain[at] & 0xff) != 0;
  };
  std::string result;
  for (std::size_t i = 0; i < plain.size(); ++i) {
    const char c = plain[i];
    const bool inert = c == '_' && in_word(i - 1) && in_word(i + 1);
    const bool links = plain.compare(i, 3, "://") == 0 || (i >= 3 && plain.compare(i - 3, 4, "www.") == 0);
    if (links || (!inert && kActive.find(c) != std::string_view::npos)) result += '\\';
    result += c;
  }
  return result;
}

// A fence longer than any run of backticks inside it.
std::string fenced(const std::string& text) {
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += fence;
  return fmt::format("{0}text\n{1}{0}\n\n", fence, text);
}

std::string row_of(const std::vector<std::string>& cells) {
  return "| " + joined(mapped(cells, escaped), " | ") + " |\n";
}

std::string table_of(const Table& table) {
  if (table.rows.empty()) return "";
  std::string text = table.title.empty() ? "" : fmt::format("### {}\n\n", escaped(table.title));
  text += row_of(table.columns) + row_of(std::vector<std::string>(table.columns.size(), "---"));
  for (const auto& row : first_n(table.rows, kRowsShown)) text += row_of(row);
  if (table.rows.size() > kRowsShown) {
    text += fmt::format("\nAnd {}.\n", counted(std::ssize(table.rows) - kRowsShown, "more row"));
  }
  return text + (table.caption.empty() ? "\n" : fmt::format("\n<sub>{}</sub>\n\n", escaped(table.caption)));
}

}  // namespace

std::string to_markdown(const Report& report) {
  std::string text = fmt::format("## fla-verify {}: {}\n\n**Result:** {}\n\n", escaped(report.command),
                                 verdict_label(report.verdict()), escaped(conclusion(report)));
  const std::vector<Fault> faults = faults_of(report);
  for (const Fault& fault : first_n(faults, kFaultsSummarised)) text += fenced(to_terminal(fault));
  if (faults.size() > kFaultsSummarised) {
    text += fmt::format("And {}.\n\n", counted(std::ssize(faults) - kFaultsSummarised, "more fault"));
  }
  for (const Table& table : report.tables) text += table_of(table);
  text += table_of(summary_table(report)) + table_of(accuracy_table(report));

  Facts facts = closing_facts(report);
  if (report.environment.contains("fla-verify"))
    facts.emplace_back("version", report.environment.at("fla-verify"));
  for (const auto& [label, value] : facts)
    text += fmt::format("- **{}:** {}\n", escaped(label), escaped(value));
  return text;
}

}  // namespace fla_verify
