#include "verify/gradcheck/gradcheck.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"
#include "verify/cases/edits.h"
#include "verify/check/suite/scope.h"
#include "verify/execute/outcome.h"
#include "verify/gradcheck/derivatives.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// NaN is the worst of all.
void keep_worse(std::optional<double>& worst, double value) {
  if (!worst || std::isnan(value) || value > *worst) worst = value;
}

int severity(Status status) {
  if (is_failure(status)) return 3;
  return status == Status::pass ? 2 : static_cast<int>(status == Status::inconclusive);
}

std::string mismatch_text(const std::optional<double>& mismatch) {
  return mismatch ? fmt::format("{:.0e}", *mismatch) : "-";
}

// The worst figures for one kernel, cotangent and input.
struct Row {
  std::string variant, driven, input;
  std::optional<double> oracle, own;  // mismatches with derivatives
  std::optional<double> ratio;        // against the oracle
  Status status = Status::skipped;
  double blind_share = 1;  // of the sharpest pass

  void add_verdict(const CaseReport& report) {
    const auto verdict = std::ranges::find(report.tensors, "d" + input, &TensorVerdict::name);
    const Status found = verdict == report.tensors.end() ? report.status : verdict->status;
    if (severity(found) > severity(status)) status = found;
    if (verdict == report.tensors.end() || severity(found) < severity(Status::pass)) return;
    keep_worse(ratio, verdict->ratio.value_or(INFINITY));
    blind_share = std::min(blind_share, verdict->blind_share);
  }
};

Table table_of(const Operator& op, std::vector<Row> rows) {
  Table table{.title = "Gradients of " + op.name,
              .caption =
                  "oracle: mismatch with a complex-step derivative. ratio: the kernel's error against the "
                  "oracle, over its limit. blind: rows that could be zeroed unnoticed. own: in float64, "
                  "mismatch with differences of its own forward.",
              .columns = {"kernel", "cotangent", "gradient", "oracle", "status", "ratio", "blind", "own"}};
  std::ranges::stable_sort(rows, {},
                           [&](const Row& r) { return std::pair(r.variant, op.find_input(r.input)); });
  for (const Row& r : rows) {
    table.rows.push_back({r.variant, r.driven, "d" + r.input, mismatch_text(r.oracle),
                          std::string(name_of(r.status)), r.ratio ? format_ratio(*r.ratio) : "-",
                          r.ratio ? format_share(r.blind_share) : "-", mismatch_text(r.own)});
  }
  return table;
}

// A case with some of its outputs' cotangents.
struct Drive {
  std::string label;
  Case c;
};

std::vector<Drive> drives_of(const Case& c) {
  std::vector<std::string> cotangents;
  for (const OutputSpec& output : c.op().outputs) {
    if (c.holds(output.when)) cotangents.push_back("d" + output.name);
  }
  std::vector<Drive> drives;
  Case together = c;
  for (const std::string& driven : cotangents) {
    Case alone = c;
    for (const std::string& name : cotangents) alone.set_present(name, name == driven);
    drives.push_back({driven, alone});
    together.set_present(driven, true);
  }
  if (cotangents.size() > 1) drives.push_back({"all", together});
  return drives;
}

void add_mismatch(CaseReport& report, const std::string& gradient, double mismatch, double limit,
                  const char* what) {
  if (mismatch <= limit) return;
  add_finding(report,
              {"gradient", gradient, fmt::format("{} by {:.2g}; the limit is {:g}", what, mismatch, limit)});
}

// Right outputs alone are no pass here.
void skip_without_gradients(const Call& call, CaseReport& report) {
  const auto is_judged_gradient = [&](const TensorVerdict& verdict) {
    return verdict.status != Status::skipped && call.find_field(verdict.name)->kind == Field::Kind::gradient;
  };
  if (report.status != Status::pass || std::ranges::any_of(report.tensors, is_judged_gradient)) return;
  report.status = Status::skipped;
  report.message = "the kernel gives no gradients for this case";
}

// The case as it ran, which lacks any tensor that the kernel does not take.
Call in_float64(const CaseReport& report) {
  return build_call(Case::parse(report.name).set("dtype", "fp64"));
}

class Checker {
 public:
  Checker(Implementation& implementation, CheckSettings settings)
      : implementation_(implementation), settings_(std::move(settings)) {
    settings_.gradients = true;
    settings_.laws.emplace();
  }

  void check(const Case& c) {
    std::map<std::string, std::vector<Judged>> by_variant;
    const size_t first = reports_.size();
    const std::vector<Drive> drives = drives_of(c);
    const Probes probes = probe_oracle(build_call(drives.back().c));
    for (const Drive& drive : drives) {
      const Call call = build_call(drive.c);
      const Tensors exact = evaluate_oracle(call);
      for (CaseReport& report : check_case(implementation_, drive.c, settings_)) {
        skip_without_gradients(call, report);
        for (const Field& gradient : call.results()) {
          if (gradient.kind != Field::Kind::gradient) continue;
          Row& row = row_of(report, drive.label, gradient.input->name);
          row.add_verdict(report);
          if (!probes.by_input.contains(row.input)) continue;
          const double error = mismatch(call, probes, row.input, exact.at(gradient.name));
          keep_worse(row.oracle, error);
          add_mismatch(report, gradient.name, error, probes.limit,
                       "the oracle differs from the derivative of its forward");
        }
        if (!report.tensors.empty()) by_variant[report.variant].push_back({drive.label, reports_.size()});
        reports_.push_back(std::move(report));
      }
      if (&drive == drives.data())
        append(unjudged_, unjudged_given_cases(std::span(reports_).subspan(first)));
    }
    for (const auto& [variant, judged] : by_variant) {
      const std::optional<Probes> own = probe_own_forward(reports_[judged.back().report]);
      if (!own) continue;
      for (const auto& [label, report] : judged) check_own_differences(label, *own, reports_[report]);
    }
  }

  GradientReport finish(const Operator& op) {
    return {std::move(reports_), table_of(op, rows_), std::move(unjudged_)};
  }

 private:
  struct Judged {
    std::string label;   // of its drive
    std::size_t report;  // in reports_
  };

  Row& row_of(const CaseReport& report, const std::string& driven, const std::string& input) {
    const std::string variant = report.variant.empty() ? implementation_.info().name : report.variant;
    Row* found = first_where(
        rows_, [&](const Row& r) { return r.variant == variant && r.driven == driven && r.input == input; });
    return found != nullptr ? *found : rows_.emplace_back(Row{variant, driven, input});
  }

  // An implementation need not take float64, so refusing it is no failure.
  std::optional<Tensors> run_in_float64(const Call& call, const std::string& variant) {
    Run run = implementation_.run(call, {.variant = variant});
    const auto is_fp64 = [](const auto& entry) { return entry.second.dtype() == DType::fp64; };
    if (run.outcome != Run::Outcome::ok || run.precision != Precision::fp64) return std::nullopt;
    if (!std::ranges::all_of(run.results, is_fp64)) return std::nullopt;
    return std::move(run.results);
  }

  std::optional<Probes> probe_own_forward(const CaseReport& report) {
    return probe_by_differences(in_float64(report),
                                [&](const Call& moved) { return run_in_float64(moved, report.variant); });
  }

  void check_own_differences(const std::string& label, const Probes& probes, CaseReport& report) {
    const Call call = in_float64(report);
    const std::optional<Tensors> results = run_in_float64(call, report.variant);
    if (!results) return;

    for (const auto& [input, unused] : probes.by_input) {
      const auto gradient = results->find("d" + input);
      if (gradient == results->end()) continue;
      const double error = mismatch(call, probes, input, gradient->second);
      add_mismatch(report, gradient->first, error, probes.limit,
                   "in float64, the backward differs from differences of its own forward");
      keep_worse(row_of(report, label, input).own, error);
    }
  }

  Implementation& implementation_;
  CheckSettings settings_;
  std::vector<CaseReport> reports_;
  std::vector<std::string> unjudged_;
  std::vector<Row> rows_;
};

}  // namespace

void require_backward(const Case& c) {
  const Operator& op = c.op();
  const bool forward_only = !op.forward_only_when.empty() && c.holds(op.forward_only_when);
  if (op.has_backward && !forward_only) return;
  throw InputError(fmt::format("'{}' has no gradients to check.", c.line()),
                   forward_only ? fmt::format("with {}, {} is forward only.", op.forward_only_when, op.name)
                                : fmt::format("{} has no backward.", op.name),
                   "use `fla-verify check` for it.");
}

std::vector<Case> gradient_cases(const Operator& op) {
  Case plain(op), packed(op);
  plain.set("T", 100).set("H", 2);
  packed.set_lengths({70, 0, 9}).set("H", 2).set("seed", 1);
  if (op.wide_heads != "H") packed.set(op.wide_heads, 4);
  std::vector<Case> cases{plain, packed};

  Case rare = Case(op).set("T", 70).set("seed", 2);
  const Case usual = rare;
  for (const InputSpec& input : op.inputs) {
    if (input.presence == Presence::rare && !input.is_index()) rare.set_present(input.name, true);
  }
  for (const OutputSpec& output : op.outputs) {
    if (!output.serving && !rare.holds(output.when) && op.find_option(output.when) != nullptr)
      rare.set(output.when, "true");
  }
  if (rare != usual) cases.push_back(with_needs(rare));
  return cases;
}

GradientReport gradcheck(Implementation& implementation, const Operator& op, std::span<const Case> cases,
                         const CheckSettings& settings) {
  for (const Case& c : cases) require_backward(c);
  Checker checker(implementation, settings);
  for (const Case& c : cases) checker.check(c);
  return checker.finish(op);
}

}  // namespace fla_verify
