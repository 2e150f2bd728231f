#include <random>

#include "fuzz/campaign/shard.h"
#include "fuzz/run.h"
#include "tools/cli/command.h"
#include "tools/cli/judging.h"

namespace fla_verify::cli {
namespace {

class Fuzz : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--budget", budget_, "How long to fuzz, such as 60s (the default without --cases) or 10m.");
    flags.add("--cases", cases_, "How many cases for each operator.", 1);
    flags.add("--seed", seed_,
              "Picks the cases. By default a fresh one, which the report gives; 0 with --shard.");
    flags.add("--shard", shard_,
              "I/N: only this part of the cases, counted from 0. `merge` joins the reports.");
    flags.add("--memory", memory_,
              "The folder that remembers failures, to replay them first; .fla-verify by default.");
    flags.add("--no-memory", no_memory_, "Neither replay nor remember failures.");
    judging_.declare(flags);
  }

  int run() override {
    constexpr uint64_t kFreshSeeds = 1'000'000;
    FuzzPlan plan;
    plan.cases = cases_;
    if (!budget_.empty()) plan.budget = parse_duration("--budget", budget_);
    const Shard shard = shard_.empty() ? Shard() : parse_shard(shard_);
    plan.shard = shard.index;
    plan.shards = shard.count;
    plan.seed = seed_ ? *seed_ : (shard_.empty() ? std::random_device()() % kFreshSeeds : 0);
    if (!no_memory_) plan.memory = memory_;
    const Opener open = judging_.prepare(plan);
    return judging_.finish_watched("fuzz", plan, [&] { return run_fuzz(open, plan); });
  }

 private:
  std::string budget_, shard_, memory_ = ".fla-verify";
  std::optional<int64_t> cases_, seed_;
  bool no_memory_ = false;
  Judging judging_;
};

const Registration<Fuzz> registration("fuzz", 20, "Run random cases, and shrink those that fail.");

}  // namespace
}  // namespace fla_verify::cli
