// Verifies, then times.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "reference/core/error.h"
#include "tools/cli/bench_rows.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "verify/report/text.h"
#include "verify/timing/benchmark.h"

namespace fla_verify::cli {
namespace {

std::vector<std::string> variants_of(Implementation& implementation, const Operator& op) {
  std::vector<std::string> names;
  for (const Variant& variant : implementation.info().variants) {
    if (variant.op == op.name) names.push_back(variant.name);
  }
  return names;
}

// First the kernel under test, then each form of the opponent.
std::vector<Contender> line_up(Implementation& ours, Implementation* opponent, const Operator& op,
                               const std::string& form) {
  const bool has_form = std::ranges::count(variants_of(ours, op), form) > 0;
  std::vector<Contender> contenders = {{&ours, has_form ? form : ""}};
  if (opponent == nullptr) return contenders;
  std::vector<std::string> forms = variants_of(*opponent, op);
  if (std::ranges::count(forms, form) > 0) forms = {form};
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
  for (const std::string& cell : cells_of(fastest, true)) cells.push_back(cell);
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

class Bench : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("OP", operators_, "Operators to time; all that the implementation has by default.");
    flags.add("--impl", implementation_, "The implementation; see `list`.");
    flags.add("--against", against_,
              "Another one to time in the same run, at its fastest form: fla, for one.");
    flags.add("--case", lines_, "A case line to time in place of the standard rows.");
    flags.add("--rows", rows_, "Only these standard rows, separated by commas.");
    flags.add("--forward-only", forward_only_, "Do not time the backward.");
    flags.add("--whole", whole_, "Judge all of a large case, not a sample of it. This is slow.");
    output_.declare(flags);
  }

  int run() override {
    const auto start = std::chrono::steady_clock::now();
    output_.check();
    for (std::string& name : operators_) name = find_operator(name).name;
    WorkerSettings settings{.operators = operators_, .timed = true};
    for (const std::string& line : lines_) settings.operators.push_back(Case::parse(line).op().name);
    const std::unique_ptr<Implementation> ours = open_implementation(implementation_, settings);
    const std::vector<BenchRow> rows = choose_rows(*ours);
    const auto opponent = against_.empty() ? nullptr : open_implementation(against_, settings);

    begin_report(ours->info(), opponent.get());
    for (const BenchRow& row : rows) time_row(row, *ours, opponent.get());
    report_.tables = {cases_, times_};
    report_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return output_.emit(std::move(report_));
  }

 private:
  std::vector<BenchRow> named_rows(const std::vector<BenchRow>& standard) const {
    std::vector<std::string> names(standard.size());
    std::ranges::transform(standard, names.begin(), &BenchRow::name);
    std::string list = rows_;
    std::ranges::replace(list, ',', '\n');
    std::vector<BenchRow> rows;
    for (const std::string& name : split_lines(list)) {
      const auto row = std::ranges::find(standard, name, &BenchRow::name);
      if (row == standard.end()) {
        throw InputError(fmt::format("there is no row '{}'", name),
                         "--rows takes the names of the standard rows for this device", suggest(name, names));
      }
      rows.push_back(*row);
    }
    return rows;
  }

  std::vector<BenchRow> choose_rows(Implementation& ours) const {
    const std::vector<BenchRow> standard = bench_rows(ours.info().device != "CPU");
    std::vector<BenchRow> rows = named_rows(standard);
    for (const std::string& line : lines_) {
      rows.push_back({fmt::format("case {}", rows.size() + 1), Case::parse(line).line(), true});
    }
    if (!rows.empty()) return rows;
    for (const BenchRow& row : standard) {
      const Operator& op = Case::parse(row.line).op();
      const bool wanted =
          operators_.empty() ? !variants_of(ours, op).empty() : std::ranges::count(operators_, op.name) > 0;
      if (wanted) rows.push_back(row);
    }
    for (const std::string& op : operators_) {
      const auto is_for_op = [&](const BenchRow& row) { return row.line.starts_with(op + " "); };
      if (std::ranges::none_of(rows, is_for_op)) rows.push_back({op, op + " B=8 T=2048 H=16", true});
    }
    return rows;
  }

  void begin_report(const ImplementationInfo& info, Implementation* opponent) {
    report_.implementation = info.name;
    report_.operators = operators_;
    report_.environment["device"] = info.device;
    report_.environment["versions"] = info.versions;
    if (opponent == nullptr) return;
    const ImplementationInfo& other = opponent->info();
    report_.settings["against"] = fmt::format("{} on {} ({})", other.name, other.device, other.versions);
    times_.columns.insert(times_.columns.end(), {"against", "its ms", "its MiB", "speed-up"});
  }

  void time_row(const BenchRow& row, Implementation& ours, Implementation* opponent) {
    const Case c = Case::parse(row.line);
    if (std::ranges::count(report_.operators, c.op().name) == 0) report_.operators.push_back(c.op().name);
    const Benchmark result =
        benchmark(c, line_up(ours, opponent, c.op(), row.form), row.backward && !forward_only_, whole_);
    cases_.rows.push_back({row.name, c.line(), result.judged});
    enter(row.name, "forward", result.forward);
    if (!result.both.empty()) enter(row.name, "with backward", result.both);
  }

  // The opponent's failures are noted, but are no part of the verdict.
  void enter(const std::string& row, const std::string& pass, const std::vector<Measurement>& all) {
    const std::vector<std::string>& cells = times_.rows.emplace_back(table_row(row, pass, all));
    std::string progress;
    for (const std::string& cell : cells) progress += cell + "  ";
    std::fprintf(stderr, "%s\n", printable(progress).c_str());

    CaseReport ours = all.front().report;
    if (is_failure(ours.status)) {
      ours.replay =
          shell_command({"fla-verify", "check", "--impl", report_.implementation, "--case", ours.name});
    }
    report_.add(std::move(ours));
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

  std::vector<std::string> operators_, lines_;
  std::string implementation_, against_, rows_;
  bool forward_only_ = false, whole_ = false;
  Output output_;

  Report report_ = start_report("bench");
  Table cases_ = {"Cases", "Each kernel ran the whole case.", {"row", "case", "judged by the oracle"}};
  Table times_ = {
      "Times",
      "The median of the whole call. MiB is the peak beyond the arguments. 'Of copy' is the rate at which "
      "arguments and results move, as a share of a plain copy's.",
      {"row", "pass", "kernel", "ms", "MiB", "of copy"}};
};

const Registration<Bench> registration("bench", 70, "Verify kernels, then time them.");

}  // namespace
}  // namespace fla_verify::cli
