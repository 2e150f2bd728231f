#include <algorithm>

#include "fuzz/run.h"
#include "tools/cli/command.h"
#include "tools/cli/judging.h"

namespace fla_verify::cli {
namespace {

class Check : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--case", lines_,
              "A case line to run in place of the suite. Several run in order in one worker.");
    judging_.declare(flags);
  }

  int run() override {
    std::vector<Case> cases;
    cases.reserve(lines_.size());
    for (const std::string& line : lines_) cases.push_back(Case::parse(line));
    RunPlan plan;
    for (const Case& c : cases) {
      if (std::ranges::count(plan.operators, &c.op()) == 0) plan.operators.push_back(&c.op());
    }
    const Opener open = judging_.prepare(plan);
    return judging_.finish_watched("check", plan, [&] { return run_check(open, plan, cases); });
  }

 private:
  std::vector<std::string> lines_;
  Judging judging_;
};

const Registration<Check> registration(
    "check", 10, "Run a suite of revealing cases that fits the kernel, or the given ones.");

}  // namespace
}  // namespace fla_verify::cli
