// `campaign` checks the arguments and merges the shards' reports; fla_verify/_campaign.py runs them on Ray.
#include <fmt/format.h>

#include <algorithm>

#include "fuzz/campaign/folder.h"
#include "fuzz/generators/stream.h"
#include "tools/cli/judging.h"
#include "tools/cli/progress.h"
#include "verify/execute/installation.h"
#include "verify/execute/process.h"
#include "verify/formats/files/io.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

constexpr int64_t kUsualShards = 64, kMostShards = 100'000;

const Flag kAddress{"--address", Flag::text,
                    "The Ray cluster to use, or auto. By default a local one is started."};
const Flag kShards{"--shards", Flag::number,
                   "How many tasks the cases are dealt out to; by default at most 64.", 1};

// Returns the script's exit code. It stops when we are interrupted, and does not outlive us.
int run_script(const Words& arguments) try {
  Launch launch = {.command = python_script("_campaign"), .captured = false};
  append(launch.command, arguments);
  return Process(launch).wait(interrupted).value_or(kNotVerified);
} catch (const Unavailable&) {
  throw Unavailable(
      fmt::format("campaigns need Python with Ray, and '{}' does not start. Put python3 on the PATH, or name "
                  "it in FLA_VERIFY_PYTHON",
                  python_program()));
}

int campaign(const Arguments& arguments) {
  RunPlan plan;
  prepare_judging(arguments, plan);
  const std::optional<int64_t> cases = arguments.number(kCases);
  const std::string budget = arguments.text(kBudget, cases ? "" : "60s");
  const double seconds = budget.empty() ? 0 : parse_duration(kBudget.name, budget).count();
  const int64_t batches = cases ? (*cases - 1) / kBatchCases + 1 : kUsualShards;
  const int64_t shards =
      std::min(arguments.number(kShards).value_or(std::min(batches, kUsualShards)), kMostShards);

  Words words = arguments.repeat({kCases}, arguments.repeat(judging_flags()));
  std::string stamps = code_stamp(arguments.text(kImpl));
  for (const std::string& source : arguments.list(kDefine)) stamps += code_stamp(source);
  const std::string identity =
      fmt::format("fuzz {}\nshards {}\nbudget {}\n{}{}", shell_command(words), shards, budget, stamps,
                  arguments.has(kKnown) ? read_text(arguments.text(kKnown)) : "");
  const CampaignFolder folder(arguments.text(kOut, ".fla-verify/campaigns"), identity,
                              arguments.number(kSeed), shards);
  words.insert(words.end(), {"--seed", std::to_string(folder.seed())});

  const std::vector<int64_t> missing = folder.saved().missing;
  fmt::print(stderr, "campaign in {}: seed {}, {} of {} to run\n", printable(folder.path().string()),
             folder.seed(), with_commas(std::ssize(missing)), counted(shards, "shard"));
  words.insert(words.begin(), {installed_program(), folder.path(), arguments.text(kAddress),
                               std::to_string(shards), joined(missing, ","), fmt::format("{}", seconds)});
  const int code = missing.empty() ? 0 : run_script(words);

  CampaignFolder::Saved saved = folder.saved();
  if (saved.reports.empty()) return code == kBadInput ? kBadInput : kNotVerified;
  Report report = merge_reports(std::move(saved.reports));
  report.command = "campaign";
  report.seconds = arguments.seconds();
  report.notes.push_back(
      fmt::format("The shards' reports are in {}.{}", folder.path().string(),
                  saved.missing.empty() ? "" : " The same command resumes this campaign."));
  const int verdict = finish_judging(arguments, std::move(report));
  if (saved.missing.empty()) folder.mark_finished();
  return verdict;
}

const Command campaign_command(
    "campaign", 120, "Fuzz on many GPUs or machines, with Ray.",
    {{kCases, kBudget,
      kSeed.with_help("Picks the cases. By default a fresh one, or that of the campaign to resume."),
      kAddress, kShards,
      kOut.with_help("Where the shards' reports are saved; .fla-verify/campaigns by default.")},
     judging_flags(),
     output_flags()},
    campaign);

}  // namespace
}  // namespace fla_verify::cli
