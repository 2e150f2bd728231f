#include <fmt/format.h>

#include <set>

#include "reference/tensor/error.h"
#include "tools/cli/shared_flags.h"
#include "verify/cases/keys.h"
#include "verify/check/models.h"
#include "verify/check/suite/suite.h"
#include "verify/formats/conventions/translate.h"
#include "verify/formats/files/case_file.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

namespace fs = std::filesystem;

// A file holds dense tensors, once: cases that differ only in how a run places them are the same file.
void add_case(Case c, std::vector<Case>& cases) {
  for (const char* key : {"layout", "copies"}) {
    if (find_key(c.op(), key) != nullptr) c.set(key, "");
  }
  add_new(cases, c);
}

// The folder that cases are added to. No file in it is ever replaced.
class CaseFolder {
 public:
  explicit CaseFolder(fs::path path) : path_(std::move(path)) {
    make_folder(path_);
    std::error_code ignored;
    for (const fs::path& entry : fs::directory_iterator(path_, ignored)) {
      stems_.insert(entry.stem());
      if (entry.extension() != ".safetensors") continue;
      const std::string line = read_metadata(entry).value_or(Metadata())[kCaseKey];
      if (!line.empty()) earlier_.emplace(line, entry);
    }
  }

  // The file that already holds this case, or else the one that it is now written to. Results are matched to
  // cases by their names less the extension, so a name is taken whatever its extension.
  fs::path add(const CaseFile& file) {
    const auto [first, last] = earlier_.equal_range(file.metadata.at(kCaseKey));
    for (auto entry = first; entry != last; ++entry) {
      if (holds(entry->second, file)) return std::move(earlier_.extract(entry).mapped());
    }
    for (int number = 0;; ++number) {
      const std::string stem = fmt::format("{}-{:03}", file.call.op().name, number);
      if (!stems_.insert(stem).second) continue;
      fs::path path = path_ / (stem + ".safetensors");
      write_case_file(path, file);
      return path;
    }
  }

  // The cases that it held before, and that were not added again.
  int64_t other_cases() const { return std::ssize(earlier_); }

 private:
  // Results left in a case would be taken for those of the next run, so they are refused.
  static bool holds(const fs::path& path, const CaseFile& file) {
    const CaseFile earlier = read_case_file(path);
    if (!is_written_alike(earlier, file)) return false;
    if (earlier.results.empty() && earlier.notes.empty()) return true;
    throw InputError(fmt::format("'{}' holds results for one of these cases.", path.string()),
                     "exporting the case again would overwrite them.",
                     "export to another folder, or move them away.");
  }

  fs::path path_;
  std::set<fs::path> stems_;
  std::multimap<std::string, fs::path> earlier_;  // by case line
};

void require_inside(const Case& c, const Limits& limits) {
  const Limit* broken = limits.broken_by(traits_of(c));
  if (broken == nullptr) return;
  throw InputError(fmt::format("the case '{}' is outside the limit {}.", c.line(), broken->text),
                   "that limit contradicts --case, --model or another limit.", "leave one of them out.");
}

std::vector<Case> chosen_cases(const Arguments& arguments) {
  RunPlan plan{.operators = named_operators(arguments)};
  if (arguments.has(kModel)) use_model(arguments.text(kModel), plan);
  plan.space.extreme = arguments.has(kExtreme);
  std::vector<Case> cases;
  for (const Case& c : given_cases(arguments)) {
    if (!plan.operators.empty() && !contains(plan.operators, &c.op())) {
      throw InputError(fmt::format("--case is a case of {}.", c.op().name),
                       "that operator is not among those named.", "name no operator beside --case.");
    }
    add_case(pinned_as_written(c, plan.space), cases);
  }
  if (arguments.has(kCase)) return cases;
  for (const Operator* op : plan.operators.empty() ? operators() : plan.operators) {
    for (const Case& c : suite(*op, plan.space, Limits(*op, arguments.list(kLimit)))) add_case(c, cases);
  }
  return cases;
}

int run_export(const Arguments& arguments) {
  const Convention convention = Convention::parse(arguments.text(kConvention));
  const auto limits_of = [&](const Case& c) { return Limits(c.op(), arguments.list(kLimit)); };
  std::vector<Case> cases = chosen_cases(arguments);
  for (const Case& c : cases) require_inside(c, limits_of(c));
  const auto left_out = std::erase_if(cases, [&](const Case& c) {
    const std::string reason =
        convention.standard() ? "" : obstacle(expressible(build_call(c, false), convention), convention);
    if (!reason.empty()) fmt::print("left out, since {}: {}\n", reason, c.line());
    return !reason.empty();
  });
  if (cases.empty() || (left_out > 0 && arguments.has(kCase))) {
    throw InputError("not every case that was asked for can be written.",
                     "the convention or the model rules it out.", "change the case, or leave it out.");
  }
  CaseFolder folder(arguments.text(kOut));
  for (const Case& c : cases) {
    const bool gradients =
        !arguments.has(kForwardOnly) && limits_of(c).broken_by(traits_of(c, true)) == nullptr;
    CaseFile file{.call = expressible(build_call(c, gradients), convention),
                  .metadata = {{kCaseKey, c.line()}}};
    if (!convention.standard()) file.metadata[kConventionKey] = convention.text();
    fmt::print("{}  {}\n", printable(folder.add(file).string()), c.line());
  }
  if (folder.other_cases() > 0) {
    fmt::print("\nThe folder also keeps {} from earlier exports, which need results too.\n",
               counted(folder.other_cases(), "case"));
  }
  fmt::print(
      "\nExported {}. Store each one's results under the same file name in another folder, then run\n"
      "  {} RESULTS\n",
      counted(std::ssize(cases), "case"),
      printable(shell_command(arguments.repeat({kDefine}, {"fla-verify", "compare", arguments.text(kOut)}))));
  return 0;
}

const Command export_command("export", 60, "Write cases for a kernel that runs elsewhere.",
                             {{kOperators.with_help("The operators whose suite is written. Default: all."),
                               kOut.with_help("The folder to write the case files in.").as_required(), kCase,
                               kConvention, kModel, kLimit, kForwardOnly.with_help("Write no cotangents."),
                               kExtreme}},
                             run_export);

}  // namespace
}  // namespace fla_verify::cli
