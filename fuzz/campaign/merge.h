// Joins the reports of a run's shards into the report that one process would have made.
#pragma once

#include <string>
#include <vector>

#include "verify/findings/report.h"

namespace fla_verify {

struct NamedReport {
  std::string name;  // for messages: its file
  Report report;
};

// The result is incomplete, and so no pass, unless the parts are every shard of one run, once each and
// finished. Whole runs of one implementation, such as fuzzing with several seeds, may be joined too. No
// failure is dropped either way. Throws InputError for a report of another command than `check` or `fuzz`.
Report merge_reports(std::vector<NamedReport> parts);

}  // namespace fla_verify
