#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "reference/tensor/error.h"
#include "tools/cli/command.h"
#include "verify/cases/keys.h"
#include "verify/check/models.h"
#include "verify/check/suite/suite.h"
#include "verify/formats/conventions/translate.h"
#include "verify/formats/files/case_file.h"
#include "verify/formats/files/convention_key.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

namespace fs = std::filesystem;

// A file holds dense tensors, once: cases that differ only in how a run places them are the same file.
void add_case(Case c, std::vector<Case>& cases) {
  for (const char* key : {"layout", "copies"}) {
    if (find_key(c.op(), key) != nullptr) c.set(key, "");
  }
  if (std::ranges::count(cases, c) == 0) cases.push_back(std::move(c));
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
      if (const std::string line = case_line_of(entry); !line.empty()) earlier_.emplace(line, entry);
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
  static std::string case_line_of(const fs::path& path) try {
    return list_safetensors(Source::of_file(path)).values[kCaseKey];
  } catch (const InputError&) {
    return "";
  }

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

class Export : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("OP", operators_, "The operators whose suite is written. Default: all.");
    flags.add("-o,--out", folder_, "The folder to write the case files in.");
    flags.require("-o,--out");
    flags.add("--case", lines_, "A case line to write, in place of the suite. May be repeated.");
    flags.add("--convention", convention_, "How to spell the tensors; see `list conventions`.");
    flags.add("--model", model_, "Use a model's shapes and gate range; see `list models`.");
    flags.add("--limit", limits_,
              "What the kernel takes, such as K=128 or dtype=bf16. The suite is built inside it.");
    flags.add("--forward-only", forward_only_, "Write no cotangents.");
    flags.add("--extreme", extreme_, "Include the regimes that kernels opt into.");
  }

  int run() override {
    const Convention convention = Convention::parse(convention_);
    std::vector<Case> cases = chosen_cases();
    for (const Case& c : cases) require_inside(c, Limits(c.op(), limits_));
    const auto left_out = std::erase_if(cases, [&](const Case& c) {
      const std::string reason =
          convention.standard() ? "" : obstacle(expressible(build_call(c, false), convention), convention);
      if (!reason.empty()) fmt::print("left out, since {}: {}\n", reason, c.line());
      return !reason.empty();
    });
    if (cases.empty() || (left_out > 0 && !lines_.empty())) {
      throw InputError("not every case that was asked for can be written.",
                       "the convention or the model rules it out.", "change the case, or leave it out.");
    }
    CaseFolder folder(folder_);
    for (const Case& c : cases) {
      CaseFile file{.call = expressible(build_call(c, with_gradients(c)), convention),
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
        counted(std::ssize(cases), "case"), printable(shell_command({"fla-verify", "compare", folder_})));
    return 0;
  }

 private:
  bool with_gradients(const Case& c) const {
    return !forward_only_ && Limits(c.op(), limits_).broken_by(traits_of(c, true)) == nullptr;
  }

  std::vector<Case> chosen_cases() const {
    RunPlan plan;
    std::vector<const Operator*>& named = plan.operators;
    named.reserve(operators_.size());
    for (const std::string& name : operators_) named.push_back(&find_operator(name));
    if (!model_.empty()) use_model(model_, plan);
    plan.space.extreme = extreme_;
    std::vector<Case> cases;
    for (const std::string& line : lines_) {
      const Case c = Case::parse(line);
      if (!named.empty() && std::ranges::count(named, &c.op()) == 0) {
        throw InputError(fmt::format("--case is a case of {}.", c.op().name),
                         "that operator is not among those named.", "name no operator beside --case.");
      }
      add_case(pinned_as_written(c, plan.space), cases);
    }
    if (!lines_.empty()) return cases;
    for (const Operator* op : named.empty() ? operators() : named) {
      for (const Case& c : suite(*op, plan.space, Limits(*op, limits_))) add_case(c, cases);
    }
    return cases;
  }

  std::vector<std::string> operators_, lines_, limits_;
  std::string folder_, convention_, model_;
  bool forward_only_ = false, extreme_ = false;
};

const Registration<Export> registration("export", 60, "Write cases for a kernel that runs elsewhere.");

}  // namespace
}  // namespace fla_verify::cli
