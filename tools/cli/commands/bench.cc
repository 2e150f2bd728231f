// Verifies, then times.

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "reference/tensor/error.h"
#include "tools/cli/bench_rows.h"
#include "tools/cli/output.h"
#include "tools/cli/progress.h"
#include "tools/cli/shared_flags.h"
#include "verify/bench/benchmark.h"
#include "verify/check/suite/obligations.h"
#include "verify/execute/outcome.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

constexpr const char *kForward = "forward", *kBoth = "with backward";

std::vector<std::string> variants_of(Implementation& implementation, const Operator& op) {
  return mapped(filtered(implementation.info().variants, [&](const Variant& v) { return v.op == op.name; }),
                &Variant::name);
}

// First the kernel under test, then each form of the opponent.
std::vector<Contender> line_up(Implementation& ours, Implementation* opponent, const Operator& op,
                               const std::string& form) {
  std::vector<Contender> contenders = {{&ours, contains(variants_of(ours, op), form) ? form : ""}};
  if (opponent == nullptr) return contenders;
  std::vector<std::string> forms = variants_of(*opponent, op);
  if (contains(forms, form)) forms = {form};
  if (forms.empty()) forms = {""};
  for (const std::string& name : forms) contenders.push_back({opponent, name});
  return contenders;
}

// The kernel, its time and its memory. Only an opponent is given a time that was not verified.
std::vector<std::string> cells_of(const Measurement& measurement, bool opponent) {
  const std::optional<Timing>& timing = measurement.timing;
  const std::string status(name_of(measurement.report.status));
  if (!measurement.verified() && !(opponent && timing)) return {measurement.report.variant, status, ""};
  return {measurement.report.variant,
          fmt::format("{:.4g}{}", timing->milliseconds, measurement.verified() ? "" : " (" + status + ")"),
          fmt::format("{:.0f}", static_cast<double>(timing->extra_bytes) / (1 << 20))};
}

std::string share_of_copy(const Measurement& measurement) {
  const std::optional<Timing>& timing = measurement.timing;
  if (!measurement.verified() || timing->copy_bytes_per_second == 0) return "";
  const double bytes_per_second =
      static_cast<double>(measurement.bytes_moved) / (1e-3 * timing->milliseconds);
  return fmt::format("{:.0f}%", 100 * bytes_per_second / timing->copy_bytes_per_second);
}

std::vector<std::string> table_row(const std::string& row, const std::string& pass,
                                   std::span<const Measurement> all) {
  const Measurement& ours = all.front();
  std::vector<std::string> cells = cells_of(ours, false);
  cells.insert(cells.begin(), {row, pass});
  cells.push_back(share_of_copy(ours));
  if (all.size() == 1) return cells;
  const auto time_of = [](const Measurement& m) { return m.timing ? m.timing->milliseconds : 1e300; };
  const auto rank_of = [&](const Measurement& m) { return std::pair(!m.verified(), time_of(m)); };
  const Measurement& fastest = *std::ranges::min_element(all.subspan(1), {}, rank_of);
  append(cells, cells_of(fastest, true));
  cells.push_back(ours.verified() && fastest.timing ? fmt::format("{:.2f}", time_of(fastest) / time_of(ours))
                                                    : "");
  return cells;
}

std::string reason_of(const CaseReport& report) {
  if (!report.findings.empty()) return report.findings.front().message;
  std::vector<std::string> wrong;
  for (const TensorVerdict& tensor : report.tensors) {
    if (tensor.status == Status::fail) wrong.push_back(tensor.name);
  }
  return wrong.empty() ? report.message : "it is wrong in " + join_words(wrong);
}

const Flag kAgainst{"--against", Flag::text,
                    "Another one to time in the same run, at its fastest form: fla, for one."};
const Flag kRows{"--rows", Flag::text, "Only these standard rows, separated by commas."};
const Flag kWhole{"--whole", Flag::toggle, "Judge all of a large case, not a sample of it. This is slow."};
const Flag kHard{"--hard", Flag::toggle,
                 "Also time each row on steep gates, ragged packing, no decay and near-parallel keys."};
const Flag kJudges{
    kJobs.name, Flag::number,
    "Cases to judge at once; above 1, other untimed work overlaps too. By default half the cores, at most 8.",
    1};

class Bench {
 public:
  explicit Bench(const Arguments& arguments) : arguments_(arguments) {}

  int run() {
    const Output output(arguments_);
    output.check(implementation_files(against_));
    WorkerSettings settings = worker_settings(arguments_, operators_);
    settings.timed = true;
    for (const Case& c : given_cases(arguments_)) settings.operators.push_back(c.op().name);
    ours_.push_back(open_implementation(arguments_.text(kImpl), settings));
    const std::vector<BenchRow> rows = choose_rows(*ours_.front());
    const int jobs = given_jobs(arguments_, std::clamp<int>(std::thread::hardware_concurrency() / 2, 1, 8));
    while (arguments_.has(kHard) && jobs > 1 && ours_.size() < 3)
      ours_.push_back(open_implementation(arguments_.text(kImpl), settings));
    settings.declarations.clear();
    const auto opponent = against_.empty() ? nullptr : open_implementation(against_, settings);

    describe_implementation(*ours_.front(), report_);
    report_.operators = operators_;
    if (opponent != nullptr) {
      const ImplementationInfo& other = opponent->info();
      report_.settings["against"] = fmt::format("{} on {} ({})", other.name, other.device, other.versions);
      append(times_.columns, {"against", "its ms", "its MiB", "speed-up"});
    }
    const auto heats = mapped(rows, [&](const BenchRow& row) { return heat_of(row, opponent.get()); });
    catch_interrupts();
    std::size_t entered = 0;
    const Phases phases = benchmark(heats, {arguments_.has(kWhole), jobs, interrupted},
                                    [&](auto outcomes) { enter_row(rows[entered++], outcomes); });
    if (interrupted()) report_.incomplete = "interrupted";
    report_.tables = {cases_, times_};
    if (arguments_.has(kHard)) report_.tables.push_back(hard_times_);
    report_.notes.push_back(fmt::format(
        "Wall time: {:.1f} s making tensors, {:.1f} s in first runs, {:.1f} s timing, {:.1f} s judging.",
        phases.making, phases.running, phases.timing, phases.judging));
    report_.seconds = arguments_.seconds();
    return output.emit(std::move(report_));
  }

 private:
  std::vector<BenchRow> choose_rows(Implementation& ours) const {
    const std::vector<BenchRow> standard = bench_rows(ours.info().device != "CPU");
    std::string list = arguments_.text(kRows);
    std::ranges::replace(list, ',', '\n');
    std::vector<BenchRow> rows;
    for (const std::string& name : split_lines(list)) {
      const auto row = std::ranges::find(standard, name, &BenchRow::name);
      if (row == standard.end()) {
        throw InputError(fmt::format("there is no row '{}'", name),
                         "--rows takes the names of the standard rows for this device",
                         suggest(name, mapped(standard, &BenchRow::name)));
      }
      rows.push_back(*row);
    }
    for (const Case& c : given_cases(arguments_))
      rows.push_back({fmt::format("case {}", rows.size() + 1), c.line(), true});
    if (!rows.empty()) return rows;
    for (const BenchRow& row : standard) {
      const Operator& op = Case::parse(row.line).op();
      if (operators_.empty() ? !variants_of(ours, op).empty() : contains(operators_, op.name))
        rows.push_back(row);
    }
    for (const std::string& op : operators_) {
      const auto is_for_op = [&](const BenchRow& row) { return row.line.starts_with(op + " "); };
      if (std::ranges::any_of(rows, is_for_op)) continue;
      const Operator& spec = find_operator(op);
      rows.push_back({op, case_from(spec, "B=8 T=2048 H=16").line(), spec.has_backward});
    }
    return rows;
  }

  // The row's own race comes first, then those of its hard cases.
  Heat heat_of(const BenchRow& row, Implementation* opponent) {
    const Case c = Case::parse(row.line);
    add_new(report_.operators, c.op().name);
    const bool gradients = row.backward && !arguments_.has(kForwardOnly);
    Heat heat = {{c, line_up(*ours_.front(), opponent, c.op(), row.form), gradients}};
    if (!arguments_.has(kHard)) return heat;
    for (const HardCase& hard : hard_cases(c)) {
      heat.push_back(
          {hard.c, line_up(*ours_[heat.size() % ours_.size()], nullptr, c.op(), row.form), gradients});
    }
    return heat;
  }

  void enter_row(const BenchRow& row, std::span<const Benchmark> outcomes) {
    const Case c = Case::parse(row.line);
    const Benchmark& plain = outcomes.front();
    cases_.rows.push_back({row.name, c.line(), plain.judged});
    enter(row.name, kForward, plain.forward);
    if (!plain.both.empty()) enter(row.name, kBoth, plain.both);
    for (std::size_t i = 1; i < outcomes.size(); ++i) {
      const HardCase hard = hard_cases(c)[i - 1];
      cases_.rows.push_back({row.name + ": " + hard.inputs, hard.c.line(), outcomes[i].judged});
      enter_hard({row.name, hard.inputs, kForward}, outcomes[i].forward.front(), plain.forward.front());
      if (plain.both.empty()) continue;
      enter_hard({row.name, hard.inputs, kBoth}, outcomes[i].both.front(), plain.both.front());
    }
  }

  void enter_ours(Table& table, std::vector<std::string> cells, CaseReport ours) {
    std::fprintf(stderr, "%s\n", printable(joined(cells, "  ")).c_str());
    table.rows.push_back(std::move(cells));
    if (is_failure(ours.status)) {
      ours.replay = shell_command(
          arguments_.repeat({kNames, kDeclare, kDefine},
                            {"fla-verify", "check", "--impl", report_.implementation, "--case", ours.name}));
    }
    report_.add(std::move(ours));
  }

  void enter_hard(std::vector<std::string> cells, const Measurement& hard, const Measurement& plain) {
    append(cells, cells_of(hard, false));
    cells.push_back(hard.verified() && plain.verified()
                        ? fmt::format("{:.2f}", hard.timing->milliseconds / plain.timing->milliseconds)
                        : "");
    enter_ours(hard_times_, std::move(cells), hard.report);
  }

  // The opponent's failures are noted, but are no part of the verdict.
  void enter(const std::string& row, const std::string& pass, const std::vector<Measurement>& all) {
    enter_ours(times_, table_row(row, pass, all), all.front().report);
    for (const Measurement& other : std::span(all).subspan(1)) {
      if (other.verified()) continue;
      report_.notes.push_back(fmt::format("{}, {}: {} {} is not verified: {}", row, pass, against_,
                                          other.report.variant, reason_of(other.report)));
    }
    if (const std::optional<Timing>& timing = all.front().timing;
        timing && timing->copy_bytes_per_second > 0) {
      report_.environment["copy bandwidth"] = fmt::format("{:.0f} GB/s", timing->copy_bytes_per_second / 1e9);
    }
  }

  const Arguments& arguments_;
  const Words operators_ = mapped(named_operators(arguments_), &Operator::name);
  const std::string against_ = arguments_.text(kAgainst);
  std::vector<std::unique_ptr<Implementation>> ours_;  // more workers let hard cases run beside their row

  Report report_ = start_report("bench");
  Table cases_ = {"Cases", "Each kernel ran the whole case.", {"row", "case", "judged by the oracle"}};
  Table times_ = {
      "Times",
      "The median of the whole call. MiB is the peak beyond the arguments. 'Of copy' is the rate at which "
      "arguments and results move, as a share of a plain copy's.",
      {"row", "pass", "kernel", "ms", "MiB", "of copy"}};
  Table hard_times_ = {"Hard inputs",
                       "The row's tokens and kernel on other inputs, timed straight after it.",
                       {"row", "inputs", "pass", "kernel", "ms", "MiB", "over the row"}};
};

const Command bench_command("bench", 70, "Verify kernels, then time them.",
                            {{kOperators, kImpl, kNames, kDeclare, kAgainst,
                              kCase.with_help("A case line to time in place of the standard rows."), kRows,
                              kForwardOnly, kWhole, kHard, kJudges},
                             output_flags()},
                            [](const Arguments& arguments) { return Bench(arguments).run(); });

}  // namespace
}  // namespace fla_verify::cli
