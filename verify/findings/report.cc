#include "verify/findings/report.h"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <set>
#include <thread>

#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr std::size_t kFewCases = 8;
constexpr std::size_t kPicturedFailures = 40;
constexpr std::size_t kCasesBetweenDrops = 256;

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unnamed";
}

std::set<const CaseReport*> pictured_cases(const std::vector<CaseReport>& cases) {
  std::set<const CaseReport*> chosen;
  std::map<std::string_view, const CaseReport*> closest;
  for (const CaseReport& c : cases) {
    const TensorVerdict* worst = c.worst_tensor();
    if (worst == nullptr) continue;
    if (is_failure(c.status) && !c.duplicate && chosen.size() < kPicturedFailures) chosen.insert(&c);
    if (c.status != Status::pass || worst->map.cells.empty()) continue;
    const CaseReport*& best = closest[c.op];
    if (best == nullptr || c.worst_ratio() > best->worst_ratio()) best = &c;
  }
  for (const auto& [op, c] : closest) chosen.insert(c);
  return chosen;
}

}  // namespace

double severity(const TensorVerdict& tensor) {
  return tensor.ratio.value_or(tensor.status == Status::fail ? std::numeric_limits<double>::infinity() : 0);
}

const TensorVerdict* CaseReport::worst_tensor() const {
  const auto rank = [](const TensorVerdict& t) { return std::pair(t.status == Status::fail, severity(t)); };
  const TensorVerdict* worst = nullptr;
  for (const TensorVerdict& tensor : tensors) {
    if (is_conclusive(tensor.status) && (worst == nullptr || rank(tensor) > rank(*worst))) worst = &tensor;
  }
  return worst;
}

double CaseReport::worst_ratio() const { return worst_tensor() == nullptr ? 0 : severity(*worst_tensor()); }

std::vector<std::string> CaseReport::replay_lines() const {
  std::vector<std::string> lines = after;
  lines.push_back(shrunk.empty() ? name : shrunk);
  return lines;
}

std::string_view name_of(Verdict verdict) {
  return verdict == Verdict::pass ? "pass" : verdict == Verdict::fail ? "fail" : "inconclusive";
}

Verdict Report::verdict() const {
  std::set<std::string_view> passed;
  for (const CaseReport& c : cases) {
    if (is_failure(c.status) && !c.known) return Verdict::fail;
    if (c.status == Status::pass) passed.insert(c.op);
  }
  const auto has_pass = [&](const std::string& op) { return passed.contains(op); };
  const bool covered = !passed.empty() && std::ranges::all_of(operators, has_pass);
  return incomplete.empty() && unverified.empty() && covered ? Verdict::pass : Verdict::inconclusive;
}

int Report::exit_code() const {
  const Verdict found = verdict();
  return found == Verdict::pass ? 0 : found == Verdict::fail ? 1 : 3;
}

void Report::add(CaseReport report) {
  cases.push_back(std::move(report));
  if (cases.size() % kCasesBetweenDrops == 0) drop_unused_maps();
}

void Report::drop_unused_maps() {
  if (cases.size() <= kFewCases) return;
  const std::set<const CaseReport*> pictured = pictured_cases(cases);
  for (CaseReport& c : cases) {
    if (pictured.contains(&c)) continue;
    for (TensorVerdict& tensor : c.tensors) tensor.map = {};
    c.sequence_starts = std::vector<int64_t>();
  }
}

std::vector<std::span<const CaseReport>> by_case(std::span<const CaseReport> reports) {
  std::vector<std::span<const CaseReport>> cases;
  for (const CaseReport& c : reports) {
    const bool same = !cases.empty() && cases.back().front().name == c.name &&
                      cases.back().front().index == c.index &&
                      !contains(cases.back(), c.variant, &CaseReport::variant);
    if (same) {
      cases.back() = {cases.back().data(), cases.back().size() + 1};
    } else {
      cases.emplace_back(&c, 1);
    }
  }
  return cases;
}

Report start_report(std::string command) {
  Report report = {.command = std::move(command)};
  report.environment["fla-verify"] = FLA_VERIFY_VERSION;
  report.environment["cpu"] = fmt::format("{}, {} threads", cpu_name(), std::thread::hardware_concurrency());
  if (utsname system = {}; uname(&system) == 0) {
    report.environment["system"] = fmt::format("{} {} {}", system.sysname, system.release, system.machine);
  }
  return report;
}

Status combined_status(const std::vector<TensorVerdict>& tensors) {
  for (const Status status : {Status::fail, Status::inconclusive, Status::pass}) {
    if (contains(tensors, status, &TensorVerdict::status)) return status;
  }
  return Status::skipped;
}

}  // namespace fla_verify
