#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "reference/core/operator.h"
#include "verify/report/formats.h"
#include "verify/report/page_assets.h"
#include "verify/report/svg.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr std::size_t kFaultsShown = 40, kFiguresPerCase = 8, kCasesListed = 500, kManyCases = 20;
constexpr std::size_t kFigureBudget = 4 << 20;  // bytes of a page, after which a case gets one figure

constexpr std::string_view kPlotsCaption =
    "The dotted line is the token named above. A purple band marks values that are not finite in fp32.";

std::string element(std::string_view tag, std::string_view html, std::string_view style = "") {
  return style.empty() ? fmt::format("<{0}>{1}</{0}>", tag, html)
                       : fmt::format(R"(<{0} class="{2}">{1}</{0}>)", tag, html, style);
}

std::string section(std::string_view title, std::string_view html) {
  if (html.empty()) return "";
  return fmt::format("<section>{}{}</section>\n", title.empty() ? "" : element("h2", escape_markup(title)),
                     html);
}

std::string folded(std::string_view summary, std::string_view html, bool open = false) {
  if (html.empty()) return "";
  return fmt::format("<details{}><summary>{}</summary>{}</details>", open ? " open" : "",
                     escape_markup(summary), html);
}

std::string caption(std::string_view text) {
  return text.empty() ? "" : element("p", escape_markup(text), "caption");
}

// A cell that holds a status gets its colour.
std::string_view style_of(std::string_view cell) {
  if (contains(kStatusNames, cell) || cell == "known") return cell;
  return cell == "FAIL" ? "fail" : "";
}

std::string table_html(const Table& table) {
  if (table.rows.empty()) return "";
  std::string head, body;
  for (const std::string& column : table.columns) head += element("th", escape_markup(column));
  for (const std::vector<std::string>& row : table.rows) {
    std::string cells;
    for (const std::string& cell : row) cells += element("td", escape_markup(cell), style_of(cell));
    body += element("tr", cells) + "\n";
  }
  return element("div", element("table", element("thead", element("tr", head)) + element("tbody", body)),
                 "scroll") +
         caption(table.caption);
}

std::string facts_html(const Facts& facts) {
  std::string html;
  for (const auto& [label, value] : facts) {
    const std::string text = escape_markup(value);
    const bool is_code = label == "case" || label == "shrunk" || label == "after" || label == "printed";
    html += element("dt", escape_markup(label));
    html += label == "replay" ? element("dd", element("code", text) + "<button>Copy</button>", "command")
                              : element("dd", is_code ? element("code", text) : text);
  }
  return html.empty() ? "" : element("dl", html);
}

// Whether a result's positions are tokens, and not the rows of a state.
bool has_tokens(const CaseReport& c, std::string_view result) {
  const auto op = std::ranges::find(operators(), c.op, &Operator::name);
  if (op == operators().end()) return true;
  const OutputSpec* output = (*op)->find_output(result);
  const InputSpec* input = result.empty() ? nullptr : (*op)->find_input(result.substr(1));
  return (output == nullptr && input == nullptr) ||
         contains(output != nullptr ? output->axes : input->axes, "T");
}

std::string figure(const CaseReport& c, const TensorVerdict& tensor) {
  std::string says =
      fmt::format("{}, error / limit {}", name_of(tensor.status), format_ratio(severity(tensor)));
  if (tensor.test == "rms" || tensor.test == "slope") {
    says += fmt::format(", from the {} test of a whole head; the map shows single rows", tensor.test);
  }
  if (tensor.test == "channel") says += ", from one channel over all its rows; the map shows single rows";
  std::vector<int64_t> starts;
  if (has_tokens(c, tensor.name))
    starts = c.sequence_starts.empty() ? std::vector<int64_t>{0} : c.sequence_starts;
  return element("figure", element("figcaption",
                                   escape_markup(tensor.name) + " " + element("span", escape_markup(says))) +
                               element("div", svg::error_figure(tensor.map, starts), "scroll"));
}

// The first figure is of the result that tells the most: a failing one, along tokens if there is one.
std::string figures(const CaseReport& c, std::size_t most) {
  std::vector<const TensorVerdict*> drawn;
  for (const TensorVerdict& tensor : c.tensors) {
    if (!tensor.map.cells.empty()) drawn.push_back(&tensor);
  }
  std::ranges::stable_sort(drawn, std::greater(), [&](const TensorVerdict* t) {
    return std::tuple(t->status == Status::fail, has_tokens(c, t->name), severity(*t));
  });
  drawn.resize(std::min(drawn.size(), most));
  if (drawn.empty()) return "";
  std::string others;
  for (const TensorVerdict* tensor : std::span(drawn).subspan(1)) others += figure(c, *tensor);
  return figure(c, *drawn.front()) + svg::error_legend() +
         folded(counted(std::ssize(drawn) - 1, "more map"), others);
}

class Page {
 public:
  explicit Page(const Report& report) : report_(report) {}

  std::string body() && {
    add_header();
    add_faults();
    std::string plots;
    for (const Plot& plot : report_.plots) plots += svg::line_figure(plot);
    if (!plots.empty())
      html_ += section("Along the sequence", element("div", plots, "plots") + caption(kPlotsCaption));
    for (const Table& table : report_.tables) html_ += section(table.title, table_html(table));
    html_ += section("Summary", table_html(summary_table(report_)) + histogram());
    const Table accuracy = accuracy_table(report_);
    html_ += section(accuracy.title, table_html(accuracy));
    if (report_.diagnosis.empty()) add_passes();
    html_ += section("Scope", facts_html(scope_facts(report_)));
    html_ += section("Not judged", report_.diagnosis.empty() ? facts_html(unjudged(report_)) : "");
    html_ += section("Coverage", coverage());
    html_ += section("Cases", report_.cases.size() > 1 ? case_list() : "");
    html_ += section("This run", facts_html(circumstances()));
    return std::move(html_);
  }

 private:
  void add_header() {
    const Verdict verdict = report_.verdict();
    const std::string label = report_.diagnosis.empty() ? verdict_label(verdict) : "DIAGNOSIS";
    const std::string scope = verdict_scope(report_);
    std::string line = "fla-verify " + report_.command;
    if (!report_.implementation.empty()) line += " · " + what_ran(report_);
    html_ += element("header",
                     element("h1", label + " " + element("span", escape_markup(verdict_reason(report_)))) +
                         (scope.empty() ? "" : element("p", escape_markup(scope))) +
                         element("p", escape_markup(line)),
                     name_of(verdict)) +
             "\n";
  }

  std::string details(const CaseReport& c, bool open) const {
    if (combined_status(c.tensors) == Status::skipped) return "";
    return figures(c, html_.size() < kFigureBudget ? kFiguresPerCase : 1) +
           folded("Every result", table_html(tensor_table(c)), open);
  }

  void add_faults() {
    const std::vector<Fault> faults = faults_of(report_);
    for (const Fault& fault : first_n(faults, kFaultsShown)) {
      const CaseReport& c = *fault.first;
      const std::string label =
          report_.diagnosis.empty() ? element("b", status_label(c), c.known ? "known" : "fail") + " " : "";
      const std::string title =
          label + escape_markup(kernel_name(c)) + " " + element("span", escape_markup(describe_case(c)));
      html_ +=
          section("", element("h2", title) + facts_html(facts_of(fault)) + details(c, faults.size() == 1));
    }
    if (faults.size() > kFaultsShown) {
      html_ += section("", caption(fmt::format("And {}, which --json lists.",
                                               counted(std::ssize(faults) - kFaultsShown, "more fault"))));
    }
  }

  // Those that kept their maps: of a long run, each operator's closest call.
  void add_passes() {
    std::string html;
    std::size_t shown = 0;
    for (const CaseReport& c : report_.cases) {
      const TensorVerdict* worst = c.worst_tensor();
      if (c.status != Status::pass || worst == nullptr || worst->map.cells.empty() || shown == kFaultsShown)
        continue;
      const std::string title =
          fmt::format("{}: {}, error / limit {}", kernel_name(c), c.name, format_ratio(severity(*worst)));
      const Facts replay = c.replay.empty() ? Facts() : Facts{{"replay", c.replay}};
      html += folded(title, facts_html(replay) + details(c, report_.cases.size() == 1), shown++ == 0);
    }
    html_ += section(shown == report_.cases.size() ? "Passes" : "Closest passes", html);
  }

  std::string histogram() const {
    std::vector<double> ratios;
    for (const CaseReport& c : report_.cases) {
      if (c.worst_tensor() != nullptr && c.status != Status::inconclusive) ratios.push_back(c.worst_ratio());
    }
    if (ratios.size() < kManyCases) return "";
    return element("figure", element("figcaption", "Cases by their largest error / limit") +
                                 element("div", svg::ratio_histogram(ratios), "scroll"));
  }

  // Features are "key=value", and are set out by key.
  std::string coverage() const {
    std::string html;
    for (const auto& [op, seen] : report_.coverage) {
      std::map<std::string, std::string> by_key;
      for (const auto& [feature, count] : seen.features) {
        const std::size_t split = feature.find_first_of("=<>:");
        const bool keyed = split != std::string::npos;
        const std::string value = keyed ? feature.substr(split + (feature[split] == '=' ? 1 : 0)) : feature;
        by_key[keyed ? feature.substr(0, split) : "other"] += element(
            "span", escape_markup(value) + " " + (count == 0 ? "" : element("b", "×" + with_commas(count))),
            count == 0 ? "unseen" : "");
      }
      std::string rows;
      for (const auto& [key, chips] : by_key)
        rows += element("dt", escape_markup(key)) + element("dd", chips);
      html += folded(fmt::format("{}: {} of {} pairs of these settings were judged together", op,
                                 with_commas(seen.pairs_seen), with_commas(seen.pairs_possible)),
                     element("dl", rows, "features"),
                     report_.coverage.size() == 1 && report_.cases.size() >= kManyCases);
    }
    if (html.empty()) return "";
    return html +
           caption(
               "Each count is of the judged cases that had the setting. An outlined one was never judged.");
  }

  std::string case_list() const {
    std::vector<const CaseReport*> order = mapped(report_.cases, [](const CaseReport& c) { return &c; });
    std::ranges::stable_sort(order, std::greater(), [](const CaseReport* c) {
      return std::tuple(is_failure(c->status), c->status == Status::pass, c->worst_ratio());
    });
    Table table = {.columns = {"status", "error / limit", "result", "kernel", "case"}};
    for (const CaseReport* c : first_n(order, kCasesListed)) {
      const TensorVerdict* worst = c->worst_tensor();
      table.rows.push_back({std::string(c->known ? "known" : name_of(c->status)),
                            worst == nullptr ? "" : format_ratio(severity(*worst)),
                            worst == nullptr ? "" : worst->name, c->variant, c->name});
    }
    const std::string all = counted(std::ssize(order), "result");
    return folded(order.size() > kCasesListed
                      ? fmt::format("The worst {} of {}; --json has all", kCasesListed, all)
                      : all + ", the worst first",
                  table_html(table));
  }

  Facts circumstances() const {
    Facts facts;
    for (const std::string& note : report_.notes) facts.emplace_back("note", note);
    if (!report_.implementation.empty()) facts.emplace_back("implementation", report_.implementation);
    append(facts, report_.settings);
    append(facts, report_.environment);
    if (report_.seconds > 0) facts.emplace_back("time", fmt::format("{:.1f} s", report_.seconds));
    return facts;
  }

  const Report& report_;
  std::string html_;
};

}  // namespace

std::string to_html(const Report& report) {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}</title>
<style>{}</style></head>
<body><main>
{}</main>
<script>{}</script></body></html>
)",
                     escape_markup(fmt::format("fla-verify {}: {}", report.command, verdict_reason(report))),
                     kPageStyle, Page(report).body(), kPageScript);
}

}  // namespace fla_verify
