
#include "tools/cli/judging.h"
#include "verify/text/lists.h"

namespace fla_verify::cli {
namespace {

int check(const Arguments& arguments) {
  const std::vector<Case> cases = given_cases(arguments);
  RunPlan plan;
  for (const Case& c : cases) add_new(plan.operators, &c.op());
  const Opener open = prepare_judging(arguments, plan);
  return finish_watched(arguments, plan, [&] { return run_check(open, plan, cases); });
}

const Command check_command(
    "check", 10, "Run a suite of revealing cases that fits the kernel, or the given ones.",
    {{kCase.with_help("A case line to run in place of the suite. Several run in order in one worker.")},
     judging_flags(),
     output_flags()},
    check);

}  // namespace
}  // namespace fla_verify::cli
