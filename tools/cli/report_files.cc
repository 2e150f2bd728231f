#include "tools/cli/report_files.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/formats/files/io.h"
#include "verify/report/formats.h"

namespace fla_verify::cli {
namespace {

constexpr uint64_t kHeadBytes = 1024;

// In `merge --json s0.json s1.json`, the flag has taken the first name of a glob. So a report that `merge`
// takes as input is not replaced by it, and a shard's only by fuzzing again.
std::string loss_of_json(const Report& earlier, const std::string& command) {
  if (earlier.settings.contains("shard") && command != "fuzz")
    return "is the report of shard " + earlier.settings.at("shard");
  const bool mergeable = earlier.command == "check" || earlier.command == "fuzz";
  return mergeable && command == "merge" ? fmt::format("is a report of `{}`", earlier.command) : "";
}

}  // namespace

const std::vector<ReportFormat>& report_formats() {
  static const std::vector<ReportFormat> all{
      {"--json", "Write the whole report to this file, as JSON.", to_json, "{\"schema\": "},
      {"--html", "Write the report to this file, as a page that opens offline.", to_html,
       "<title>fla-verify "},
      {"--junit", "Write the report to this file, as JUnit XML.", to_junit, "<testsuites name=\"fla-verify "},
      {"--markdown", "Write a summary to this file, as Markdown.", to_markdown, "## fla-verify "}};
  return all;
}

std::string loss_by_report(const std::filesystem::path& path, const ReportFormat& format,
                           const std::string& command) {
  if (!has_content(path)) return "";
  std::string foreign = fmt::format("is not a report that {} wrote", format.flag);
  try {
    const Source file = Source::of_file(path);
    const std::string head = file.text(0, std::min(file.size(), kHeadBytes));
    // A page of the user's may quote a summary, so only markup has its mark after the start.
    const bool ours = format.mark.starts_with('<') ? head.find(format.mark) != std::string::npos
                                                   : head.starts_with(format.mark);
    if (!ours) return foreign;
    return format.render == to_json ? loss_of_json(read_report(path), command) : "";
  } catch (const InputError&) {
    return foreign;
  }
}

EarlierReports::EarlierReports(std::span<const std::string> words) {
  if (words.empty()) return;
  command_ = words.front();
  for (std::size_t i = 0; i < words.size(); ++i) {
    for (const ReportFormat& format : report_formats()) {
      std::string path;
      if (words[i] == format.flag && i + 1 < words.size()) path = words[i + 1];
      if (words[i].starts_with(format.flag + "=")) path = words[i].substr(format.flag.size() + 1);
      if (has_content(path) && loss_by_report(path, format, command_).empty())
        files_.push_back({path, &format});
    }
  }
}

void EarlierReports::mark_unfinished() { replace("the run has not finished, or was killed", {}); }

void EarlierReports::mark_failed(const std::exception& error) {
  const auto* explained = dynamic_cast<const InputError*>(&error);
  if (explained == nullptr) return replace(fmt::format("the run failed: {}", error.what()), {});
  replace("the run failed: " + explained->problem(),
          {"cause: " + explained->cause(), "fix: " + explained->fix()});
}

void EarlierReports::replace(const std::string& reason, const std::vector<std::string>& notes) {
  if (files_.empty()) return;
  Report report = start_report(command_);
  report.headline = report.incomplete = reason;
  report.notes = notes;
  for (File& file : files_) {
    try {
      if (!file.written.empty() && read_text(file.path) != file.written) continue;
      file.written = file.format->render(report);
      write_file(file.path, file.written);
    } catch (const InputError&) {
      continue;  // the error that the user needs is the run's own
    }
  }
}

}  // namespace fla_verify::cli
