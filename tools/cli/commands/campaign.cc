// `campaign` checks the arguments and merges the shards' reports; fla_verify/_campaign.py runs them on Ray.
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "fuzz/generators/stream.h"
#include "reference/tensor/error.h"
#include "tools/cli/campaign_folder.h"
#include "tools/cli/judging.h"
#include "tools/cli/progress.h"
#include "verify/execute/installation.h"
#include "verify/formats/files/io.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

constexpr int64_t kUsualShards = 64, kMostShards = 100'000;
constexpr int kBadInput = 2, kNotVerified = 3, kNoPython = 127;

// The script runs apart from its package, whose compiled part it does not need.
constexpr const char* kProgram =
    "import runpy, sys; sys.path[:] = filter(None, sys.path); runpy.run_path(sys.argv.pop(1), "
    "run_name='__main__')";

// Returns the script's exit code. It stops when we are interrupted, and does not outlive us.
int run_script(std::vector<std::string> words) {
  const char* chosen = std::getenv("FLA_VERIFY_PYTHON");
  words.insert(words.begin(), {chosen != nullptr && *chosen != '\0' ? chosen : "python3", "-c", kProgram,
                               python_package_parent() / "fla_verify/_campaign.py"});
  if (!std::filesystem::exists(words[3])) throw Unavailable("this installation lacks " + words[3]);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  const pid_t child = fork();
  if (child == 0) {
    setpgid(0, 0);  // Ctrl-C reaches it once, through us, and never Ray's own processes
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    execvp(arguments[0], arguments.data());
    _exit(kNoPython);
  }
  int status = 0;
  for (bool told = false; child > 0 && waitpid(child, &status, WNOHANG) == 0;) {
    if (interrupted() && !std::exchange(told, true)) kill(child, SIGTERM);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  if (child < 0 || (WIFEXITED(status) && WEXITSTATUS(status) == kNoPython)) {
    throw Unavailable(
        fmt::format("campaigns need Python with Ray, and '{}' does not start. Put python3 on the PATH, or "
                    "name it in FLA_VERIFY_PYTHON",
                    words[0]));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : kNotVerified;
}

class Campaign : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--cases", cases_, "How many cases for each operator.", 1);
    flags.add("--budget", budget_, "About how long to fuzz, such as 8h; 60s without --cases.");
    flags.add("--seed", seed_, "Picks the cases. By default a fresh one, or that of the campaign to resume.");
    flags.add("--address", address_, "The Ray cluster to use, or auto. By default a local one is started.");
    flags.add("--shards", shards_, "How many tasks the cases are dealt out to; by default at most 64.", 1);
    flags.add("-o,--out", root_, "Where the shards' reports are saved; .fla-verify/campaigns by default.");
    judging_.declare(flags);
  }

  int run() override {
    const auto start = std::chrono::steady_clock::now();
    RunPlan plan;
    judging_.prepare(plan);
    if (budget_.empty() && !cases_) budget_ = "60s";
    const double seconds = budget_.empty() ? 0 : parse_duration("--budget", budget_).count();
    const int64_t batches = cases_ ? (*cases_ - 1) / kBatchCases + 1 : kUsualShards;
    const int64_t shards = std::min(shards_.value_or(std::min(batches, kUsualShards)), kMostShards);

    std::vector<std::string> words = judging_.arguments();
    if (cases_) words.insert(words.end(), {"--cases", std::to_string(*cases_)});
    const CampaignFolder folder(root_, identity(words, shards), seed_, shards);
    words.insert(words.end(), {"--seed", std::to_string(folder.seed())});

    const std::vector<int64_t> missing = folder.saved().missing;
    fmt::print(stderr, "campaign in {}: seed {}, {} of {} to run\n", printable(folder.path().string()),
               folder.seed(), with_commas(std::ssize(missing)), counted(shards, "shard"));
    words.insert(words.begin(), {installed_program(), folder.path(), address_, std::to_string(shards),
                                 fmt::format("{}", fmt::join(missing, ",")), fmt::format("{}", seconds)});
    const int code = missing.empty() ? 0 : run_script(words);

    CampaignFolder::Saved saved = folder.saved();
    if (saved.reports.empty()) return code == kBadInput ? kBadInput : kNotVerified;
    Report report = merge_reports(std::move(saved.reports));
    report.command = "campaign";
    report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    report.notes.push_back(
        fmt::format("The shards' reports are in {}.{}", folder.path().string(),
                    saved.missing.empty() ? "" : " The same command resumes this campaign."));
    const int verdict = judging_.finish(std::move(report));
    if (saved.missing.empty()) folder.mark_finished();
    return verdict;
  }

 private:
  std::string identity(const std::vector<std::string>& words, int64_t shards) const {
    const auto value_of = [&](const std::string& flag) {
      const auto found = std::ranges::find(words, flag);
      return found == words.end() ? "" : found[1];
    };
    const std::string known = value_of("--known");
    return fmt::format("fuzz {}\nshards {}\nbudget {}\n{}{}", shell_command(words), shards, budget_,
                       code_stamp(value_of("--impl")), known.empty() ? "" : read_text(known));
  }

  std::string budget_, address_, root_ = ".fla-verify/campaigns";
  std::optional<int64_t> cases_, seed_, shards_;
  Judging judging_;
};

const Registration<Campaign> registration("campaign", 120, "Fuzz on many GPUs or machines, with Ray.");

}  // namespace
}  // namespace fla_verify::cli
