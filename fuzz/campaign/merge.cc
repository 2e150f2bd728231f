#include "fuzz/campaign/merge.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "fuzz/campaign/shard.h"
#include "fuzz/generators/stream.h"
#include "reference/tensor/error.h"
#include "verify/check/suite/coverage.h"
#include "verify/check/suite/scope.h"
#include "verify/check/triage/triage.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

using Texts = std::map<std::string, std::string>;
using Problems = std::vector<std::string>;

constexpr size_t kListed = 6;

std::string value_in(const Texts& texts, const std::string& key) {
  return texts.contains(key) ? texts.at(key) : "";
}

bool sharded(const NamedReport& part) { return part.report.settings.contains("shard"); }

Shard shard_of(const NamedReport& part) {
  try {
    return sharded(part) ? parse_shard(part.report.settings.at("shard")) : Shard();
  } catch (const InputError& error) {
    throw error.within(part.name);
  }
}

// What the parts must agree on. Shards agree on everything that picks or judges cases.
Texts identity_of(const NamedReport& part, bool of_shard) {
  const Report& report = part.report;
  Texts identity{{"implementation", report.implementation}};
  if (!of_shard) return identity;
  identity.insert(report.settings.begin(), report.settings.end());
  identity.erase("shard");
  identity["shard count"] = std::to_string(shard_of(part).count);
  identity["operators"] = joined(report.operators, " ");
  identity["fla-verify"] = value_in(report.environment, "fla-verify");
  return identity;
}

void check_identities(const std::vector<NamedReport>& parts, Problems& problems) {
  const bool shards = std::ranges::any_of(parts, sharded);
  const Texts first = identity_of(parts.front(), shards);
  for (const NamedReport& part : parts) {
    const Texts own = identity_of(part, shards);
    Texts keys = own;
    keys.insert(first.begin(), first.end());
    const auto differing = std::ranges::find_if(
        keys, [&](const auto& entry) { return value_in(own, entry.first) != value_in(first, entry.first); });
    if (differing == keys.end()) continue;
    const std::string& key = differing->first;
    problems.push_back(fmt::format("{} is of another run than {} (its {} is '{}', not '{}')", part.name,
                                   parts.front().name, key, value_in(own, key), value_in(first, key)));
  }
}

void check_shards(const std::vector<NamedReport>& parts, Problems& problems) {
  const int64_t count = shard_of(parts.front()).count;
  std::map<int64_t, std::string> names;
  for (const NamedReport& part : parts) {
    const Shard shard = shard_of(part);
    if (!sharded(part) || shard.count != count) continue;
    const auto [entry, fresh] = names.try_emplace(shard.index, part.name);
    if (fresh) continue;
    problems.push_back(fmt::format("shard {}/{} is given twice, in {} and {}", shard.index, count,
                                   entry->second, part.name));
  }
  const int64_t absent = count - std::ssize(names);
  if (names.empty() || absent == 0) return;
  std::vector<std::string> missing;
  for (int64_t i = 0; i < count && missing.size() < kListed; ++i) {
    if (!names.contains(i)) missing.push_back(fmt::format("{}/{}", i, count));
  }
  if (absent > std::ssize(missing)) missing.push_back(with_commas(absent - std::ssize(missing)) + " more");
  problems.push_back(fmt::format(fmt::runtime(absent == 1 ? "shard {} is missing" : "shards {} are missing"),
                                 join_words(missing)));
}

std::string why_incomplete(const std::vector<NamedReport>& parts) {
  Problems problems;
  check_identities(parts, problems);
  check_shards(parts, problems);
  for (const NamedReport& part : parts) {
    if (part.report.incomplete.empty()) continue;
    problems.push_back(fmt::format("{} is incomplete ({})", part.name, part.report.incomplete));
  }
  if (problems.size() > kListed) {
    problems[kListed - 1] = "and " + counted(std::ssize(problems) - kListed + 1, "more problem");
    problems.resize(kListed);
  }
  return joined(problems, "; ");
}

// A whole suite meets the obligations, and random cases must. Reports from before obligations have no
// selection.
std::string selection_of(const std::vector<NamedReport>& parts) {
  for (const char* selection : {kSuiteCases, kRandomCases, kGivenCases}) {
    if (contains(parts, selection, [](auto& part) { return part.report.selection; })) return selection;
  }
  return "";
}

// Each key with all the values that it has.
Texts all_values(const std::vector<NamedReport>& parts, Texts Report::* member) {
  std::map<std::string, std::vector<std::string>> values;
  for (const NamedReport& part : parts) {
    for (const auto& [key, value] : part.report.*member) add_new(values[key], value);
  }
  Texts texts;
  for (const auto& [key, all] : values) texts[key] = joined(all, "; ");
  return texts;
}

// Every shard replays the known failures, and says which operators it has no kernel for: those count once.
void gather_cases(std::vector<NamedReport>& parts, Report& merged) {
  std::set<std::tuple<std::string, std::string, int64_t, Status>> seen;
  for (NamedReport& part : parts) {
    for (CaseReport& c : part.report.cases) {
      if (seen.emplace(c.name, c.variant, c.index, c.status).second) merged.cases.push_back(std::move(c));
    }
  }
  std::ranges::stable_sort(merged.cases, {}, [&](const CaseReport& c) {
    const auto op = std::ranges::find(merged.operators, c.op) - merged.operators.begin();
    return c.index < 0 ? std::tuple<int64_t, int64_t, int64_t>(-1, 0, 0)
                       : std::tuple(c.index / kBatchCases, op, c.index);
  });
}

// Each shard has looked into a fault by itself. Two are one if their signatures agree, or if they shrank to
// the same case.
void merge_faults(std::vector<CaseReport>& cases) {
  std::map<std::string, std::string> by_shrunk, renamed;
  for (CaseReport& c : cases) {
    if (!is_failure(c.status) || c.duplicate || c.signature.empty()) continue;
    const std::string shrunk = shrunk_key(c);
    const std::string same =
        !c.shrunk.empty() && by_shrunk.contains(shrunk) ? by_shrunk[shrunk] : c.signature;
    const auto [entry, fresh] = renamed.try_emplace(c.signature, same);
    c.duplicate = !fresh || entry->second != c.signature;
    by_shrunk.try_emplace(shrunk, entry->second);
  }
  for (CaseReport& c : cases) {
    if (renamed.contains(c.signature)) c.signature = renamed[c.signature];
  }
}

}  // namespace

Report merge_reports(std::vector<NamedReport> parts) {
  for (const NamedReport& part : parts) {
    if (part.report.command == "fuzz" || part.report.command == "check") continue;
    throw InputError(fmt::format("{} is a report of '{}'", part.name, part.report.command),
                     "only the reports of fuzz and check can be merged",
                     "give the shards' own reports, and no others");
  }
  std::ranges::stable_sort(
      parts, {}, [](const NamedReport& part) { return std::pair(!sharded(part), shard_of(part).index); });

  Report merged{.command = "merge", .implementation = parts.at(0).report.implementation};
  merged.environment = all_values(parts, &Report::environment);
  merged.settings = all_values(parts, &Report::settings);
  if (merged.settings.erase("shard") > 0)
    merged.settings["shards"] = std::to_string(shard_of(parts.front()).count);
  merged.incomplete = why_incomplete(parts);
  for (const NamedReport& part : parts) {
    for (const std::string& op : part.report.operators) add_new(merged.operators, op);
    for (const std::string& note : part.report.notes) add_new(merged.notes, note);
    merged.seconds += part.report.seconds;
    append(merged.gaps, part.report.gaps);
    if (part.report.selection != kGivenCases) continue;
    for (const std::string& reason : part.report.unverified) add_new(merged.unverified, reason);
  }
  merged.selection = selection_of(parts);
  gather_cases(parts, merged);
  merge_faults(merged.cases);
  measure_coverage(merged, merged.settings.contains("extreme"));
  state_scope(merged);
  merged.drop_unused_maps();
  return merged;
}

}  // namespace fla_verify
