#include "fuzz/runner.h"

#include <fmt/format.h>
#include <omp.h>

#include <algorithm>

#include "fuzz/coverage.h"
#include "reference/core/error.h"
#include "verify/cases/keys.h"
#include "verify/diagnose/rerun.h"
#include "verify/report/text.h"

namespace fla_verify {
namespace {

constexpr int kModestJobs = 8;  // each worker may hold a CUDA context or a whole framework

bool has_kernel(const ImplementationInfo& info, const Operator& op) {
  return std::ranges::count(info.variants, op.name, &Variant::op) > 0;
}

int job_count(const RunPlan& plan, const ImplementationInfo& info) {
  if (!plan.jobs) return info.compiles_per_shape ? 1 : std::min(omp_get_max_threads(), kModestJobs);
  return *plan.jobs == 0 ? omp_get_num_procs() : *plan.jobs;
}

// A fixed key that no operator of the run has is a typing mistake.
void check_fixed_keys(const Space& space, const std::vector<const Operator*>& operators) {
  for (const auto& [key, value] : space.fixed) {
    const auto has_key = [&, &name = key](const Operator* op) { return find_key(*op, name) != nullptr; };
    if (!operators.empty() && std::ranges::none_of(operators, has_key))
      Case(*operators.front()).set(key, value);
  }
  for (const Operator* op : operators) with_fixed_keys(Case(*op), space);
}

// What a run leaves unchecked that this entry may fail with.
std::vector<std::string> unchecked(const Entry& entry, const CheckSettings& check) {
  const Operator& op = entry.cases.back().op();
  const bool only_tensors =
      entry.symptom && entry.symptom->checks().empty() && !entry.symptom->tensors().empty();
  const bool only_outputs = only_tensors && (entry.symptom->tensors() - entry.symptom->outputs(op)).empty();
  const auto is_left_out = [&](const std::string& law) { return std::ranges::count(*check.laws, law) == 0; };
  std::vector<std::string> parts;
  if (!check.oracle) parts.emplace_back("the oracle");
  if (!check.gradients && op.has_backward && !only_outputs) parts.emplace_back("the gradients");
  if (check.laws && !only_tensors && std::ranges::any_of(law_names(), is_left_out))
    parts.emplace_back("laws");
  return parts;
}

// A check stops at the first law that fails, which need not be the one that the fuzzer tried.
CheckSettings with_recorded_laws(const Entry& entry, CheckSettings check) {
  std::vector<std::string> recorded;
  for (const std::string& law : check.laws.value_or(law_names())) {
    if (entry.symptom && entry.symptom->marks.contains(law)) recorded.push_back(law);
  }
  if (!recorded.empty()) check.laws = recorded;
  return check;
}

// How a known entry could be brought up to date, if at all.
std::string note_on(Entry entry, const std::vector<CaseReport>& reports, const CheckSettings& check) {
  Symptom shown;
  for (const CaseReport& report : reports) shown.marks.merge(Symptom::of(report).marks);
  if (!shown.empty()) {
    if (entry.symptom) return "";
    entry.symptom = shown;
    return fmt::format("{} excuses whatever its case fails with; so that anything worse fails, write: {}",
                       entry.origin, entry.text());
  }
  const auto any = [&](Status status) {
    return std::ranges::count(reports, status, &CaseReport::status) > 0;
  };
  if (!any(Status::pass) || any(Status::inconclusive)) return "";
  if (const std::vector<std::string> parts = unchecked(entry, check); !parts.empty()) {
    return fmt::format("{} does not fail here, but may still be needed: this run leaves out {}", entry.origin,
                       join_words(parts));
  }
  return fmt::format("{} is listed as a known failure, but now passes; remove it: {}", entry.origin,
                     entry.text());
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
      operators_(plan.operators) {
  const ImplementationInfo& info = implementation_->info();
  if (operators_.empty()) {
    std::ranges::copy_if(fla_verify::operators(), std::back_inserter(operators_),
                         [&](const Operator* op) { return has_kernel(info, *op); });
  }
  space_.few_shapes |= info.compiles_per_shape;
  space_.extreme |=
      info.name == "cpu" || info.name == "oracle" || info.name == "cuda" || info.name.starts_with("cuda:");
  check_fixed_keys(space_, operators_);

  describe_implementation(*implementation_, report_);
  for (const Operator* op : operators_) report_.operators.push_back(op->name);
  for (const auto& [key, value] : space_.fixed) report_.settings[key] = value;
  if (!space_.model.empty()) report_.settings["model"] = space_.model;
  if (const Convention& convention = plan.check.convention;
      convention.description() != Convention().description()) {
    report_.settings["convention"] = convention.description();
  }
  if (space_.extreme) report_.settings["extreme"] = "true";
  if (!plan.check.gradients) report_.settings["gradients"] = "not checked";
  if (plan.check.precision) report_.settings["precision"] = name_of(*plan.check.precision);
  if (plan.check.laws) report_.settings["laws"] = fmt::format("{}", fmt::join(*plan.check.laws, ","));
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
    } else {
      consume(worker_.check(Case(*op), plan_.check));
    }
  }
  return runnable;
}

void Runner::run_in_order(const std::vector<Case>& cases) {
  worker_.restart();
  std::vector<Judged> all;  // triage waits, since it would disturb the worker
  for (const Case& c : cases) {
    if (!stopped()) all.push_back(worker_.check(c, plan_.check));
  }
  for (Judged& judged : all) consume(std::move(judged));
}

std::optional<Judged> Runner::replay(const Entry& entry) {
  std::optional<Judged> last;
  if (stopped() || std::ranges::count(operators_, &entry.cases.back().op()) == 0) return last;
  if (entry.cases.size() > 1) worker_.restart();
  const CheckSettings check = with_recorded_laws(entry, plan_.check);
  for (const Case& c : entry.cases) last = worker_.check(c, check);
  return last;
}

void Runner::replay_known() {
  // What an entry shows beyond its record waits, since a later entry may account for it.
  std::vector<std::pair<const Entry*, Judged>> worse;
  for (const Entry& entry : plan_.known) {
    std::optional<Judged> judged = replay(entry);
    if (!judged) continue;
    if (std::string note = note_on(entry, judged->reports, plan_.check);
        !note.empty() && !plan_.triage.interrupted())
      report_.notes.push_back(std::move(note));
    for (CaseReport& report : judged->reports) {
      const Symptom shown = Symptom::of(report), expected = shown & entry.symptom.value_or(shown);
      const bool is_worse = !(shown - expected).empty();
      if (is_worse) worse.push_back({&entry, {judged->judged, {report}, judged->history}});
      if (!expected.empty()) triage_.expect(judged->judged, judged->history, report, entry.symptom);
      if (!is_worse) add(std::move(report));
    }
  }
  for (auto& [entry, judged] : worse) {
    if (found_) return;
    CaseReport& report = judged.reports.front();
    examine(judged, report);
    if (!report.known) {
      report_.notes.push_back(fmt::format("{} is known to fail with '{}', but now fails with '{}'",
                                          entry->origin, entry->symptom.value_or(Symptom()).text(),
                                          Symptom::of(report).text()));
    }
    add(std::move(report));
  }
}

void Runner::replay_remembered(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    Entry fixed;
    for (const Case& c : entry.cases) {
      if (const std::optional<Case> allowed = within(space_, c)) fixed.cases.push_back(*allowed);
    }
    if (fixed.cases.size() < entry.cases.size()) continue;
    if (std::optional<Judged> judged = replay(fixed)) consume(std::move(*judged));
  }
}

void Runner::run(const std::function<std::optional<Job>()>& next) {
  run_jobs(
      open_, worker_, job_count(plan_, implementation_->info()),
      [&] { return stopped() ? std::nullopt : next(); }, [&](Judged judged) { consume(std::move(judged)); });
}

void Runner::consume(Judged judged) {
  if (found_) return;
  for (CaseReport& report : judged.reports) {
    if (is_failure(report.status)) examine(judged, report);
    add(std::move(report));
  }
}

void Runner::examine(const Judged& judged, CaseReport& report) {
  if (const std::optional<Entry> entry =
          triage_.examine(judged.judged, judged.history, report, out_of_time())) {
    const std::string note = "To expect this fault, list it in a --known file: " + entry->text();
    if (std::ranges::count(report_.notes, note) == 0) report_.notes.push_back(note);
  }
  if (plan_.stop_at_first && !report.known) found_ = true;
}

void Runner::add(CaseReport report) {
  report_.add(std::move(report));
  if (plan_.on_case) plan_.on_case(report_);
}

Report Runner::finish() {
  if (plan_.triage.interrupted()) report_.incomplete = "interrupted";
  measure_coverage(report_, space_.extreme);
  report_.drop_unused_maps();
  report_.seconds = elapsed().count();
  return std::move(report_);
}

}  // namespace fla_verify
