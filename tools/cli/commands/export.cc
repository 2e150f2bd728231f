#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "fuzz/models.h"
#include "reference/core/error.h"
#include "tools/cli/command.h"
#include "verify/cases/keys.h"
#include "verify/check/suite.h"
#include "verify/conventions/files.h"
#include "verify/conventions/translate.h"
#include "verify/files/case_file.h"
#include "verify/files/dump.h"
#include "verify/report/text.h"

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

// Results may have any name and format, so only what an export holds itself is overwritten.
void require_no_results(const fs::path& path, const Operator& op) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return;
  bool pickled = false;
  const TorchReader unread = [&](const Sources& files) {
    pickled = true;
    return std::map<std::string, Dump>{{files.begin()->first, {}}};
  };
  Dump old;
  try {
    old = list_dump(Source::of_file(path), path.filename().string(), unread);
  } catch (const InputError&) {
    return;  // nothing readable would be lost
  }
  const auto is_argument = [&](const auto& stored) {
    const std::optional<Field::Kind> kind = kind_of(op, stored.first);
    return kind == Field::Kind::input || kind == Field::Kind::cotangent;
  };
  if (!pickled && std::ranges::all_of(old.tensors, is_argument)) return;
  throw InputError(fmt::format("'{}' holds results, or other tensors than a case's.", path.string()),
                   "exporting would overwrite them.", "export to another folder, or move them away.");
}

class Export : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("OP", operators_, "The operators whose fixed suite is written. Default: all.");
    flags.add("-o,--out", folder_, "The folder to write the case files in.");
    flags.require("-o,--out");
    flags.add("--case", lines_, "A case line to write, in place of the suite. May be repeated.");
    flags.add("--convention", convention_, "How to spell the tensors; see `list conventions`.");
    flags.add("--model", model_, "Use a model's shapes and gate range; see `list models`.");
    flags.add("--forward-only", forward_only_, "Write no cotangents.");
    flags.add("--extreme", extreme_, "Include the regimes that kernels opt into.");
  }

  int run() override {
    const Convention convention = Convention::parse(convention_);
    std::vector<Case> cases = chosen_cases();
    std::erase_if(cases, [&](const Case& c) {
      const std::string reason =
          convention.standard() ? "" : obstacle(expressible(build_call(c, false), convention), convention);
      if (!reason.empty()) fmt::print("left out, since {}: {}\n", reason, c.line());
      return !reason.empty();
    });
    make_folder(folder_);
    std::vector<fs::path> paths;
    std::map<std::string, int> counts;
    for (const Case& c : cases) {
      paths.push_back(fs::path(folder_) /
                      fmt::format("{}-{:03}.safetensors", c.op().name, counts[c.op().name]++));
      require_no_results(paths.back(), c.op());
    }
    for (std::size_t i = 0; i < cases.size(); ++i) {
      CaseFile file{.call = expressible(build_call(cases[i], !forward_only_), convention),
                    .metadata = {{"case", cases[i].line()}}};
      if (!convention.standard()) file.metadata[kConventionKey] = convention.text();
      write_case_file(paths[i], file);
      fmt::print("{}  {}\n", printable(paths[i].string()), cases[i].line());
    }
    fmt::print(
        "\nWrote {}. Store each one's results under the same file name in another folder, then run\n  {} "
        "RESULTS --require-results\n",
        counted(std::ssize(cases), "case"), printable(shell_command({"fla-verify", "compare", folder_})));
    return 0;
  }

 private:
  std::vector<Case> chosen_cases() const {
    RunPlan plan;
    std::vector<const Operator*>& named = plan.operators;
    named.reserve(operators_.size());
    for (const std::string& name : operators_) named.push_back(&find_operator(name));
    if (!model_.empty()) use_model(model_, plan);
    if (!lines_.empty()) plan.space.longest = 0;
    std::vector<Case> cases;
    for (const std::string& line : lines_) {
      const Case c = Case::parse(line);
      if (!named.empty() && std::ranges::count(named, &c.op()) == 0) {
        throw InputError(fmt::format("--case is a case of {}.", c.op().name),
                         "that operator is not among those named.", "name no operator beside --case.");
      }
      add_case(with_fixed_keys(c, plan.space), cases);
    }
    if (!lines_.empty()) return cases;
    for (const Operator* op : named.empty() ? operators() : named) {
      for (const Case& c : suite(*op, extreme_)) {
        if (fits_fixed_keys(c, plan.space)) add_case(with_fixed_keys(c, plan.space), cases);
      }
    }
    return cases;
  }

  std::vector<std::string> operators_, lines_;
  std::string folder_, convention_, model_;
  bool forward_only_ = false, extreme_ = false;
};

const Registration<Export> registration("export", 60, "Write cases for a kernel that runs elsewhere.");

}  // namespace
}  // namespace fla_verify::cli
