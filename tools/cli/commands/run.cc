#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "tools/cli/dumps.h"
#include "tools/cli/kernel_flags.h"
#include "tools/cli/output.h"
#include "verify/execute/translated.h"
#include "verify/explain/diagnose/rerun.h"
#include "verify/findings/summary.h"
#include "verify/formats/conventions/gates.h"
#include "verify/formats/files/convention_key.h"
#include "verify/report/terminal.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

// A user's plugin or function keeps the file's convention. The implementations that we name keep their own.
Rerun answer_file(Implementation& implementation, const CaseFile& file, const std::string& name) {
  const std::string& given = implementation.info().name;
  const std::string family = given.substr(0, given.find(':'));
  const bool named =
      family == "cpu" || family == "oracle" || family == "cuda" || family == "mutant" || family == "fla";
  const Convention convention = convention_of(file.metadata);
  Translated translated(implementation, named ? Convention() : convention);
  const Field* gate = respelled_gate(file.call, convention);
  if (!named || gate == nullptr || file.call.default_precision() == Precision::fp64)
    return rerun(translated, file.call, name);
  return rerun(translated, file.call.with({{gate->name, file.call.tensor(gate->name).cast(DType::fp32)}}),
               name);
}

bool is_safetensors(const std::filesystem::path& path) try {
  list_safetensors(Source::of_file(path));
  return true;
} catch (const InputError&) {
  return false;
}

// What writing the answer to this call there would destroy. An earlier answer from the same source to the
// same call is no loss, and neither is a copy of the call.
std::string loss_by_answer(const std::filesystem::path& path, const CaseFile& file,
                           const std::string& source) {
  if (!has_content(path)) return "";
  try {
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
}

class RunFile : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("FILE", paths_, "A case file or a dump. Results that it holds are ignored.");
    flags.require("FILE");
    flags.add("-o,--out", out_, "The case file to write: the inputs, with the results.");
    flags.require("-o,--out");
    flags.add("--impl", implementation_, "The implementation to run. Default: cuda with a GPU, else cpu.");
    declarations_.declare(flags);
    dumps_.declare(flags);
    output_.declare(flags);
  }

  int run() override {
    check_writable(out_);
    const FoundCall call = dumps_.find_one(paths_);
    BindSettings settings = dumps_.settings();
    settings.results = false;
    CaseFile file = read_call(call, settings);
    Output::Inputs inputs = {paths_of({call}), {implementation_}};
    const bool in_place = is_in_place(call);
    if (in_place) inputs.files.clear();
    output_.check(inputs, out_);

    const std::unique_ptr<Implementation> implementation = open_implementation(
        implementation_, {.operators = {file.call.op().name}, .declarations = declarations_.texts()});
    Report report = start_report("run");
    describe_implementation(*implementation, report);
    report.operators = {file.call.op().name};
    report.notes = file.notes;
    if (!in_place) output_.refuse_loss("-o", out_, loss_by_answer(out_, file, what_ran(report)));
    Rerun answer = answer_file(*implementation, file, call.name());
    std::vector<std::string> more = declarations_.arguments();
    more.insert(more.begin(), {"--impl", report.implementation, "-o", out_});
    answer.report.replay = dumps_.replay("run", call, more);
    if (!answer.run.missing.empty()) {
      report.incomplete =
          fmt::format("the kernel did not return {}; if it never does, pass --declare omit={}",
                      join_words(answer.run.missing), fmt::join(answer.run.missing, ","));
    }
    if (answer.answered) {
      file.results = std::move(answer.run.results);
      if (!settings.set.contains("precision")) file.precision = answer.run.precision;
      file.metadata[kSourceKey] = what_ran(report);
      file.metadata.erase(kCutFromKey);  // it now holds more than `diagnose --cut` would write again
      if (in_place && !keeps_all(call, file))
        report.notes.push_back("the earlier file is kept as " + back_up());
      write_case_file(out_, file);
    } else if (has_content(out_)) {
      report.notes.push_back(out_ + " was not written: it still holds what it held before this run");
    }
    if (!answer.answered || is_failure(answer.report.status) || !report.incomplete.empty()) {
      report.add(std::move(answer.report));
      return output_.emit(std::move(report));
    }
    report.headline = announce(file, report);
    answer.report.message = "its results were stored, not judged";
    report.add(std::move(answer.report));
    output_.write(report);
    return 0;
  }

 private:
  bool is_in_place(const FoundCall& call) const {
    std::error_code ignored;
    return call.paths.size() == 1 && std::filesystem::equivalent(call.paths.front(), out_, ignored) &&
           is_safetensors(out_);
  }

  static bool keeps_all(const FoundCall& call, const CaseFile& file) try {
    const Tensors kept = spell_call(file.call, convention_of(file.metadata)).tensors();
    return std::ranges::all_of(call.dump.tensors, [&](const auto& stored) {
      return kept.contains(stored.first) && kept.at(stored.first).identical(stored.second.load());
    });
  } catch (const InputError&) {
    return false;  // a tensor that cannot be loaded is none of the call's
  }

  // Numbered as by `cp --backup`.
  std::string back_up() const {
    for (int number = 1;; ++number) {
      std::string name = fmt::format("{}.~{}~", out_, number);
      std::error_code error;
      if (std::filesystem::copy_file(out_, name, error)) return name;
      if (error == std::errc::file_exists) continue;
      throw InputError(fmt::format("cannot keep '{}' as '{}': {}.", out_, name, error.message()),
                       "-o names the input, which holds tensors that would be lost.",
                       "write to another file.");
    }
  }

  std::string announce(const CaseFile& file, const Report& report) const {
    std::vector<std::string> names;
    for (const Field& field : file.call.results()) {
      if (file.results.contains(field.name)) names.push_back(field.name);
    }
    std::string headline = fmt::format("wrote {} to {}", join_words(names), out_);
    fmt::print("{}{}\n", to_terminal(closing_facts(report)), printable(headline));
    return headline;
  }

  std::vector<std::string> paths_;
  std::string out_, implementation_;
  DeclarationFlags declarations_;
  DumpFlags dumps_;
  Output output_;
};

const Registration<RunFile> registration("run", 40, "Evaluate a case file's inputs, and store the results.");

}  // namespace
}  // namespace fla_verify::cli
