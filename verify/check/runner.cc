#include "verify/check/runner.h"

#include <fmt/format.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "verify/cases/distinct.h"
#include "verify/cases/keys.h"
#include "verify/check/checker/configurations.h"
#include "verify/check/large.h"
#include "verify/check/suite/coverage.h"
#include "verify/check/suite/scope.h"
#include "verify/execute/outcome.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int kModestJobs = 8;  // each worker may hold a CUDA context or a whole framework

bool has_kernel(const ImplementationInfo& info, const Operator& op) {
  return contains(info.variants, op.name, &Variant::op);
}

// A compiler keeps one core busy, so each core gets a worker, as far as memory goes. A device whose memory we
// do not know may serve only one process, as a TPU does.
int compiling_jobs(const ImplementationInfo& info) {
  constexpr int64_t kMost = 16, kBytesEach = int64_t{3} << 30;
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (info.device != "CPU") bytes = std::min(bytes, info.free_device_bytes);
  return static_cast<int>(
      std::clamp<int64_t>(bytes / kBytesEach, 1, std::min<int64_t>(omp_get_max_threads(), kMost)));
}

int job_count(const RunPlan& plan, const ImplementationInfo& info) {
  if (!plan.jobs)
    return info.compiles_per_shape ? compiling_jobs(info) : std::min(omp_get_max_threads(), kModestJobs);
  return *plan.jobs == 0 ? omp_get_num_procs() : *plan.jobs;
}

// A fixed key that no operator of the run has is a typing mistake.
void check_fixed_keys(const Space& space, const std::vector<const Operator*>& operators) {
  for (const auto& [key, value] : space.fixed) {
    const auto has_key = [&, &name = key](const Operator* op) { return find_key(*op, name) != nullptr; };
    if (!operators.empty() && std::ranges::none_of(operators, has_key))
      throw unknown_key(*operators.front(), key);
  }
  for (const Operator* op : operators) with_fixed_keys(Case(*op), space);
}

// So is a limit that none of them has.
void check_limits(const std::vector<std::string>& texts, const std::vector<const Operator*>& operators) {
  if (operators.empty()) return;
  const Limits well_formed(*operators.front(), texts, Limits::Unknown::ignore);
  for (const std::string& text : texts) {
    for (const std::string& word : limit_words(text)) {
      const auto parts = [&](const Operator* op) {
        return Limits(*op, {word}, Limits::Unknown::ignore).all().size();
      };
      const Operator* best = std::ranges::max(operators, {}, parts);
      const Limits known(*best, {word});
    }
  }
}

}  // namespace

Runner::Runner(const std::string& command, const Opener& open, const RunPlan& plan)
    : open_(open),
      plan_(plan),
      implementation_(open(0, 0)),
      worker_(implementation_),
      triage_(*implementation_, plan.check, plan.triage, plan.space),
      report_(start_report(command)),
      space_(plan.space),
      operators_(plan.operators),
      pool_(open, worker_, job_count(plan, implementation_->info())) {
  const ImplementationInfo& info = implementation_->info();
  if (operators_.empty())
    operators_ = filtered(fla_verify::operators(), [&](auto* op) { return has_kernel(info, *op); });
  space_.few_shapes |= info.compiles_per_shape;
  for (const Variant& variant : info.variants) append(space_.serving, variant.serving);
  space_.extreme |=
      info.name == "cpu" || info.name == "oracle" || info.name == "cuda" || info.name.starts_with("cuda:");
  check_fixed_keys(space_, operators_);
  check_limits(plan.check.limits, operators_);
  // Seconds of work, in a kernel that takes no memory of its own.
  if (command == "fuzz" && !info.allocates) space_.largest_copied_state = int64_t{128} * 128;

  describe_implementation(*implementation_, report_);
  report_.operators = mapped(operators_, &Operator::name);
  for (const auto& [key, value] : space_.fixed) report_.settings[key] = value;
  if (!plan.check.limits.empty()) report_.settings["limits"] = joined(plan.check.limits, " ");
  if (!space_.model.empty()) report_.settings["model"] = space_.model;
  if (const std::string text = plan.check.convention.description(); text != Convention().description())
    report_.settings["convention"] = text;
  if (space_.extreme) report_.settings["extreme"] = "true";
  if (!plan.check.gradients) report_.settings["gradients"] = "not checked";
  if (plan.check.precision) report_.settings["precision"] = name_of(*plan.check.precision);
  if (plan.check.laws) report_.settings["laws"] = joined(*plan.check.laws, ",");
  if (info.autotunes && !plan.check.autotune.empty()) report_.settings["autotune"] = plan.check.autotune;
  if (!plan.check.oracle) {
    report_.settings["oracle"] = "not used";
    report_.notes.emplace_back(
        "Only the laws were checked. A kernel that is wrong in a consistent way keeps them.");
  }
}

std::vector<const Operator*> Runner::runnable_operators() {
  std::vector<const Operator*> runnable;
  for (const Operator* op : operators_) {
    if (stopped()) break;  // a worker that was interrupted as it started names no kernel
    if (has_kernel(implementation_->info(), *op)) {
      runnable.push_back(op);
      append(report_.gaps, excluded_obligations(*op, space_, limits_of(*op)));
    } else {
      consume(worker_.check(Case(*op), plan_.check));
    }
  }
  return runnable;
}

std::vector<Limits> Runner::limits_of(const Operator& op) {
  const Limited limited(*implementation_, op, plan_.check.limits);
  return mapped(variants_of(*implementation_, op, plan_.check),
                [&](const Variant& variant) { return limited.limits(variant.name); });
}

std::vector<Case> Runner::refit_declined(size_t first) {
  const std::span<CaseReport> reports = std::span(report_.cases).subspan(first);
  std::set<std::string> seen;
  for (const CaseReport& report : reports) seen.insert(report.name);
  std::vector<Case> cases;
  for (CaseReport& report : reports) {
    const auto is_whole = [](const Refusal& refusal) { return refusal.taken.empty(); };
    const auto is_open = [&](const Refusal& refusal) {
      return is_whole(refusal) || (refusal.taken == refusal.declined && !refusal.declared);
    };
    if (stopped() || std::ranges::none_of(report.refusals, is_open)) continue;
    CheckSettings settings = plan_.check;
    settings.variant = report.variant;
    const std::optional<Refit> refit = worker_.refit(Case::parse(report.name), settings, space_);
    if (!refit) continue;
    if (!refit->refusals.empty()) std::erase_if(report.refusals, is_whole);
    append(report.refusals, refit->refusals);
    if (seen.insert(refit->taken.line()).second) cases.push_back(refit->taken);
  }
  return cases;
}

void Runner::run_in_order(const std::vector<Case>& cases, std::shared_ptr<HeadStart> on_first) {
  CheckSettings settings = plan_.check;
  settings.head_start = std::move(on_first);
  worker_.restart();
  std::vector<Judged> all;  // triage waits, since it would disturb the worker
  for (const Case& c : cases) {
    if (stopped()) break;
    all.push_back(worker_.check(c, settings));
    if (plan_.on_judged) std::ranges::for_each(all.back().reports, plan_.on_judged);
  }
  for (Judged& judged : all) consume(std::move(judged));
}

void Runner::run(const std::function<std::optional<Job>()>& next) {
  pool_.run([&] { return stopped() ? std::nullopt : next(); },
            [&](Judged judged) { consume(std::move(judged)); });
}

void Runner::run(const std::vector<Job>& jobs) {
  size_t next = 0;
  run([&] { return next < jobs.size() ? std::optional(jobs[next++]) : std::nullopt; });
}

void Runner::run_large(const std::vector<const Operator*>& operators, std::chrono::duration<double> time,
                       const std::function<Case(const Operator&)>& values, std::vector<Job> first) {
  if (time.count() == 0) return run(first);
  std::vector<Series> all;
  for (const Operator* op : operators)
    append(all, large_series(space_, limits_of(*op), [&] { return values(*op); }));

  std::atomic<bool> cut_short = false;
  const auto end = elapsed() + time;
  const LargeTime allowed{
      .each =
          time.count() * std::min(1.0, pool_.size() / static_cast<double>(std::max<size_t>(all.size(), 1))),
      .all = time.count(),
      .stopped = [&] { return stopped() || (budget_ && elapsed() > end); },
      .cut_short = [&] { cut_short = true; }};

  // A series starts whatever its first case takes, unless the kernel or the oracle is very slow.
  constexpr double kLeastPatience = 40;  // seconds
  const bool slow = std::ranges::any_of(operators, &Operator::slow);
  const double patience = slow ? time.count() : std::max(kLeastPatience, 4 * time.count());
  const double most = patience * pool_.size() * static_cast<double>(operators.size());
  std::atomic<double> spent = 0;
  std::vector<Job> jobs = std::move(first);
  for (const Series& series : all) {
    jobs.emplace_back([&](Worker& worker) {
      std::vector<Judged> done;
      if (spent < most) done = run_series(worker, series, plan_.check, space_, allowed);
      if (spent >= most) cut_short = true;
      for (const Judged& judged : done) spent += judged.kernel_seconds + judged.judge_seconds;
      return done;
    });
    // Tuning compiles every configuration, which takes longer than the whole suite.
    const bool tunes = series.tuned && implementation_->info().autotunes;
    if (tunes && operators.size() == 1 && !plan_.stop_at_first) jobs.back() = pool_.start_early(jobs.back());
  }
  size_t next = 0;  // even after a stop, since a job that was started early refers to these variables
  pool_.run([&] { return next < jobs.size() ? std::optional(jobs[next++]) : std::nullopt; },
            [&](Judged judged) { consume(std::move(judged)); });
  if (cut_short && !budget_)
    note(fmt::format("The large cases had {:g} s. With more, as in --large {:g}s, they grow further.",
                     time.count(), 6 * time.count()));
}

void Runner::consume(Judged judged) {
  if (found_) return;
  if (!judged.judged.gives(kDistinct) && Case::parse(judged.reports.front().name).gives(kDistinct)) {
    note(fmt::format(
        "'{}' is too large to hold in memory, so most of its heads or batch entries were copies: {}",
        judged.judged.line(), judged.reports.front().name));
    judged.judged = with_copies(judged.judged);  // so that it stays cheap as it shrinks
  }
  for (CaseReport& report : judged.reports) {
    if (is_failure(report.status)) examine(judged, report);
    add(std::move(report));
  }
}

void Runner::examine(const Judged& judged, CaseReport& report) {
  if (plan_.on_judged) plan_.on_judged(report);
  triage_.examine(judged.judged, judged.history, report, out_of_time());
  if (report.known && judged.judged.size("copies") > 1 && !contains(report.checks, "copies"))
    note("A known failure kept the copies of this case from being checked: " + report.name);
  if (triage_.out_of_time()) {
    note(
        "Compiling took the time for looking into failures, so some are not shrunk to the end. A replay line "
        "has more time.");
  } else if (!report.known && !report.duplicate) {
    advise_on_error(report);
  }
  if (plan_.stop_at_first && !report.known) found_ = true;
}

// Many kernels state their limits by raising an error, which only their user can tell from a fault.
void Runner::advise_on_error(CaseReport& report) {
  if (!report.fix.empty() || !report.tensors.empty() || !contains(report.findings, "error", &Finding::check))
    return;
  const Case c = Case::parse(report.replay_lines().back());
  CheckSettings settings = plan_.check;
  settings.variant = report.variant;
  settings.autotune = report.configuration;
  const std::optional<Refit> refit = Refitter(*implementation_, c.op(), settings, space_, true).refit(c);
  std::vector<std::string> limits;
  for (const Refusal& refusal : refit ? refit->refusals : std::vector<Refusal>()) {
    if (!refusal.declared)
      limits.push_back(limit_between(Case::parse(refusal.declined), Case::parse(refusal.taken)));
  }
  if (limits.empty()) return;
  report.fix = "if the kernel is not meant to take such a call, " + how_to_declare(joined(limits, " "));
}

void Runner::note(const std::string& text) {
  if (!text.empty()) add_new(report_.notes, text);
}

void Runner::add(CaseReport report) {
  report_.add(std::move(report));
  if (plan_.on_case) plan_.on_case(report_);
}

Report Runner::finish() {
  for (const Entry& entry : triage_.offered_entries())
    note("To expect this fault, list it in a --known file: " + entry.text());
  if (plan_.triage.interrupted()) report_.incomplete = "interrupted";
  measure_coverage(report_, space_.extreme);
  state_scope(report_);
  state_configurations(plan_.check.autotune, report_);
  report_.drop_unused_maps();
  report_.seconds = elapsed().count();
  return std::move(report_);
}

}  // namespace fla_verify
