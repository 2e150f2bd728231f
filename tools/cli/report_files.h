// The files that --json, --html, --junit and --markdown name: which may be replaced, and how an earlier
// report is kept from standing for a run that wrote none.
#pragma once

#include <exception>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "verify/findings/report.h"

namespace fla_verify::cli {

struct ReportFormat {
  std::string flag, help;
  std::string (*render)(const Report&);
  std::string_view mark;  // every report of this format has it near its start
};

const std::vector<ReportFormat>& report_formats();

// What `command` would destroy by writing a report there, as in "is a shard's report". Empty if the file
// is absent or empty, or is an earlier report that this one may replace.
std::string loss_by_report(const std::filesystem::path& path, const ReportFormat& format,
                           const std::string& command);

// The earlier reports that a command line is going to replace. They are found from its words, since it may
// not parse. Nothing here throws InputError: a file that cannot be written is refused by Output::check.
class EarlierReports {
 public:
  explicit EarlierReports(std::span<const std::string> words);

  // Makes each say that the run has not finished, which stays if the program is killed.
  void mark_unfinished();

  // Makes each say why the run failed, unless the run has written its own report there.
  void mark_failed(const std::exception& error);

 private:
  struct File {
    std::filesystem::path path;
    const ReportFormat* format;
    std::string written;  // by this class; empty before that
  };

  void replace(const std::string& reason, const std::vector<std::string>& notes);

  std::string command_;
  std::vector<File> files_;
};

}  // namespace fla_verify::cli
