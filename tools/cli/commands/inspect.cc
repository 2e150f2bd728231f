#include <fmt/format.h>

#include "tools/cli/dumps.h"
#include "tools/cli/output.h"
#include "verify/explain/diagnose/inspection.h"
#include "verify/report/terminal.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

int run_inspect(const Arguments& arguments) {
  const auto [calls, passed_over] = find_calls(arguments);
  const Output output(arguments);
  output.check(paths_of(calls));
  Report report = start_report("inspect");
  report.headline = fmt::format("listed {}; nothing was judged", counted(std::ssize(calls), "dump"));
  for (const FoundCall& call : calls) {
    const Inspection found = inspect(call.dump, bind_settings(arguments), call.name());
    for (const Table& table : found.tables) fmt::print("{}\n", to_terminal(table));
    fmt::print("{}{}", to_terminal(found.facts), &call == &calls.back() ? "" : "\n");
    append(report.tables, found.tables);
    for (const auto& [label, text] : found.facts)
      report.notes.push_back(fmt::format("{}: {}: {}", call.name(), label, text));
  }
  if (!passed_over.empty()) {
    report.notes.push_back("these files are not used: " + quoted_list(passed_over));
    fmt::print("{}", to_terminal(Facts{{"note", report.notes.back()}}));
  }
  output.write(report);
  return 0;
}

const Command inspect_command("inspect", 70, "Show what a dump holds, and how it is read.",
                              {dump_flags("A case file, a dump or a folder of them."), output_flags()},
                              run_inspect);

}  // namespace
}  // namespace fla_verify::cli
