#include <random>

#include "fuzz/campaign/shard.h"
#include "fuzz/run.h"
#include "tools/cli/judging.h"

namespace fla_verify::cli {
namespace {

const Flag kShard{"--shard", Flag::text,
                  "I/N: only this part of the cases, counted from 0. `merge` joins the reports."};
const Flag kMemory{"--memory", Flag::text,
                   "The folder that remembers failures, to replay them first; .fla-verify by default."};
const Flag kNoMemory{"--no-memory", Flag::toggle, "Neither replay nor remember failures."};

int fuzz(const Arguments& arguments) {
  constexpr uint64_t kFreshSeeds = 1'000'000;
  FuzzPlan plan;
  plan.cases = arguments.number(kCases);
  if (arguments.has(kBudget)) plan.budget = parse_duration(kBudget.name, arguments.text(kBudget));
  const Shard shard = arguments.has(kShard) ? parse_shard(arguments.text(kShard)) : Shard();
  plan.shard = shard.index;
  plan.shards = shard.count;
  plan.seed =
      arguments.number(kSeed).value_or(arguments.has(kShard) ? 0 : std::random_device()() % kFreshSeeds);
  if (!arguments.has(kNoMemory)) plan.memory = arguments.text(kMemory, ".fla-verify");
  const Opener open = prepare_judging(arguments, plan);
  return finish_watched(arguments, plan, [&] { return run_fuzz(open, plan); });
}

const Command fuzz_command(
    "fuzz", 20, "Run random cases, and shrink those that fail.",
    {{kBudget, kCases,
      kSeed.with_help("Picks the cases. By default a fresh one, which the report gives; 0 with --shard."),
      kShard, kMemory, kNoMemory},
     judging_flags(),
     output_flags()},
    fuzz);

}  // namespace
}  // namespace fla_verify::cli
