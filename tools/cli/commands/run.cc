#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "tools/cli/dumps.h"
#include "tools/cli/output.h"
#include "verify/execute/translated.h"
#include "verify/explain/diagnose/compare.h"
#include "verify/findings/summary.h"
#include "verify/formats/conventions/gates.h"
#include "verify/report/terminal.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

// A user's plugin or function keeps the file's convention. The implementations that we name keep their own.
Rerun answer_file(Implementation& implementation, const CaseFile& file, const std::string& name) {
  const std::string& given = implementation.info().name;
  const bool named =
      contains(Words{"cpu", "oracle", "cuda", "mutant", "fla"}, given.substr(0, given.find(':')));
  const Convention convention = convention_of(file.metadata);
  Translated translated(implementation, named ? Convention() : convention);
  const Field* gate = respelled_gate(file.call, convention);
  if (!named || gate == nullptr || file.call.default_precision() == Precision::fp64)
    return rerun(translated, file.call, name);
  return rerun(translated, file.call.with({{gate->name, file.call.tensor(gate->name).cast(DType::fp32)}}),
               name);
}

// What writing the answer to this call there would destroy. An earlier answer from the same source to the
// same call is no loss, and neither is a copy of the call.
std::string loss_by_answer(const std::filesystem::path& path, const CaseFile& file,
                           const std::string& source) try {
  if (!has_content(path)) return "";
  const CaseFile earlier = read_case_file(path);
  if (!earlier.notes.empty()) return "holds tensors that are no part of this call";
  if (!is_written_alike(earlier, file)) return "holds another call";
  if (earlier.results.empty()) return "";
  if (!earlier.metadata.contains(kSourceKey)) return "holds the results of another kernel";
  const std::string& other = earlier.metadata.at(kSourceKey);
  return other == source ? "" : "holds the results of " + other;
} catch (const InputError&) {
  return "is not a case file";
}

bool keeps_all(const FoundCall& call, const CaseFile& file) try {
  const Tensors kept = spell_call(file.call, convention_of(file.metadata)).tensors();
  return std::ranges::all_of(call.dump.tensors, [&](const auto& stored) {
    return kept.contains(stored.first) && kept.at(stored.first).identical(stored.second.load());
  });
} catch (const InputError&) {
  return false;  // a tensor that cannot be loaded is none of the call's
}

// Numbered as by `cp --backup`.
std::string back_up(const std::string& out) {
  for (int number = 1;; ++number) {
    std::string name = fmt::format("{}.~{}~", out, number);
    std::error_code error;
    if (std::filesystem::copy_file(out, name, error)) return name;
    if (error == std::errc::file_exists) continue;
    throw InputError(fmt::format("cannot keep '{}' as '{}': {}.", out, name, error.message()),
                     "-o names the input, which holds tensors that would be lost.", "write to another file.");
  }
}

int run_file(const Arguments& arguments) {
  const std::string out = arguments.text(kOut);
  check_writable(out);
  const FoundCall call = find_one_call(arguments);
  BindSettings settings = bind_settings(arguments);
  settings.results = false;
  CaseFile file = read_call(call, settings);
  std::error_code ignored;
  const bool in_place = call.paths.size() == 1 &&
                        std::filesystem::equivalent(call.paths.front(), out, ignored) && read_metadata(out);
  const Output output(arguments);
  output.check(in_place ? paths_of({}) : paths_of({call}), out);

  const auto implementation =
      open_implementation(arguments.text(kImpl), worker_settings(arguments, {file.call.op().name}));
  Report report = start_report("run");
  describe_implementation(*implementation, report);
  report.operators = {file.call.op().name};
  report.notes = file.notes;
  if (!in_place) output.refuse_loss("-o", out, loss_by_answer(out, file, what_ran(report)));
  Rerun answer = answer_file(*implementation, file, call.name());
  answer.report.replay = replay_command(
      arguments, call, arguments.repeat({kNames, kDeclare}, {"--impl", report.implementation, "-o", out}));
  if (!answer.run.missing.empty()) {
    report.incomplete = fmt::format("the kernel did not return {}; if it never does, pass --declare omit={}",
                                    join_words(answer.run.missing), fmt::join(answer.run.missing, ","));
  }
  if (answer.answered) {
    file.results = std::move(answer.run.results);
    if (!settings.set.contains("precision")) file.precision = answer.run.precision;
    file.metadata[kSourceKey] = what_ran(report);
    file.metadata.erase(kCutFromKey);  // it now holds more than `diagnose --cut` would write again
    if (in_place && !keeps_all(call, file))
      report.notes.push_back("the earlier file is kept as " + back_up(out));
    write_case_file(out, file);
  } else if (has_content(out)) {
    report.notes.push_back(out + " was not written: it still holds what it held before this run");
  }
  if (!answer.answered || is_failure(answer.report.status) || !report.incomplete.empty()) {
    report.add(std::move(answer.report));
    return output.emit(std::move(report));
  }
  Words names = mapped(file.call.results(), &Field::name);
  std::erase_if(names, [&](const std::string& name) { return !file.results.contains(name); });
  const std::string facts = to_terminal(closing_facts(report));
  report.headline = fmt::format("wrote {} to {}", join_words(names), out);
  fmt::print("{}{}\n", facts, printable(report.headline));
  answer.report.message = "its results were stored, not judged";
  report.add(std::move(answer.report));
  output.write(report);
  return 0;
}

const Command run_command(
    "run", 40, "Evaluate a case file's inputs, and store the results.",
    {dump_flags("A case file or a dump. Results that it holds are ignored."),
     {kOut.with_help("The case file to write: the inputs, with the results.").as_required(), kImpl, kNames,
      kDeclare},
     output_flags()},
    run_file);

}  // namespace
}  // namespace fla_verify::cli
