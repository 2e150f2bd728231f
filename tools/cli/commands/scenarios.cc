#include "fuzz/scenarios/scenarios.h"

#include "tools/cli/judging.h"
#include "verify/text/lists.h"

namespace fla_verify::cli {
namespace {

const Flag kCount{"--count", Flag::number, "How many scenarios for each operator; 24 by default.", 1};
const Flag kSteps{"--steps", Flag::text, "Play only these, such as 'admit 0; prefill 0:5; decode 0'."};

// A role's own flags. Without a kernel or a convention of its own, it has that of the role before it.
struct Role {
  std::string name;
  Flag kernel, convention, limit;
};

const Role kRoles[] = {
    {"prefill",
     kImpl.with_help("The kernel for prefills, and for other steps that have none; see `list`."),
     kConvention,
     {"--prefill-limit", Flag::list, "A limit of the prefill kernel alone."}},
    {"decode",
     {"--decode", Flag::text, "The kernel for decode steps, and for drafts unless --draft is given."},
     {"--decode-convention", Flag::text, "Its convention, if that is not --convention."},
     {"--decode-limit", Flag::list, "A limit of the decode kernel alone."}},
    {"draft",
     {"--draft", Flag::text, "The kernel that verifies drafts, and stores the state after each."},
     {"--draft-convention", Flag::text, "Its convention, if that is not the decode kernel's."},
     {"--draft-limit", Flag::list, "A limit of the draft kernel alone."}}};

// Those that a failure's replay command needs.
Flags kernel_flags() {
  Flags flags;
  for (const Role& role : kRoles) append(flags, {role.kernel, role.convention, role.limit});
  append(flags, filtered(kKernelFlags, [](const Flag& flag) { return flag.name != kImpl.name; }));
  append(flags, {kLimit, kSet, kModel});
  return flags;
}

// Each role is judged as `check` would judge it with that role's flags. Roles with one kernel share its
// worker.
std::vector<scenarios::Server> open_servers(const Arguments& arguments) {
  std::vector<scenarios::Server> servers;
  Arguments own = arguments;
  for (const Role& role : kRoles) {
    if (arguments.has(role.kernel)) own.given[kImpl.name] = arguments.list(role.kernel);
    if (arguments.has(role.convention)) own.given[kConvention.name] = arguments.list(role.convention);
    if (arguments.has(role.kernel) || role.name == "decode") own.given[kLimit.name] = arguments.list(kLimit);
    append(own.given[kLimit.name], arguments.list(role.limit));

    RunPlan plan;
    const Opener open = prepare_judging(own, plan);
    const bool another = arguments.has(role.kernel) || arguments.has(role.convention);
    const bool shared = !servers.empty() && (!another || own.text(kImpl) == "caller");
    servers.push_back({role.name, shared ? servers.back().implementation : open(0, 0), plan.check});
  }
  return servers;
}

int play(const Arguments& arguments) {
  ScenarioPlan plan;
  if (arguments.has(kSteps)) plan.steps = scenarios::parse_steps(arguments.text(kSteps));
  plan.seed = arguments.number(kSeed).value_or(0);
  plan.count = arguments.number(kCount).value_or(plan.count);
  prepare_judging(arguments, plan);
  plan.triage.replay_flags = arguments.repeat(kernel_flags());
  return finish_watched(arguments, plan, [&] {
    plan.servers = open_servers(arguments);
    return run_scenarios(plan);
  });
}

const Command scenarios_command(
    "scenarios", 25, "Play a serving engine's scheduler on prefill, decode and draft kernels.",
    {{kOperators, kCount, kSeed.with_help("That of the first scenario; 0 by default."), kSteps, kNoShrink},
     kernel_flags(),
     output_flags()},
    play);

}  // namespace
}  // namespace fla_verify::cli
