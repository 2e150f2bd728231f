#include <fmt/format.h>

#include <cmath>
#include <concepts>
#include <limits>

#include "reference/tensor/error.h"
#include "verify/formats/files/io.h"
#include "verify/formats/files/json.h"
#include "verify/report/formats.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int kSchema = 1;

InputError not_a_report(const std::string& cause) {
  return {"this is not a report of fla-verify", cause, "pass a file that --json wrote."};
}

// Each record's members are listed once, for writing and for reading. A key has its member's name. It is left
// out when it has its default, unless it is among the ALWAYS.
#define KEY(member) key(#member, x.member, false);
#define KEY_ALWAYS(member) key(#member, x.member, true);
#define KEYS(...) NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(KEY, __VA_ARGS__))
#define ALWAYS(...) NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(KEY_ALWAYS, __VA_ARGS__))

void keys(Location& x, auto&& key) { KEYS(sequence, head, token, row, channel); }
void keys(ErrorMap& x, auto&& key) { KEYS(heads, positions, positions_per_cell, cells); }
void keys(Coverage& x, auto&& key) { ALWAYS(features, pairs_seen, pairs_possible); }

void keys(TensorVerdict& x, auto&& key) {
  ALWAYS(name, status, ratio);
  KEYS(test, note, first, last, worst, failing_heads, rows, failing_rows, blind_share, relative_error,
       precision_met, map);
}

void keys(Finding& x, auto&& key) {
  ALWAYS(check, message);
  KEYS(tensor);
}

void keys(Refusal& x, auto&& key) {
  ALWAYS(declined);
  KEYS(taken, message, declared, unimplemented);
}

void keys(Gap& x, auto&& key) {
  ALWAYS(op, what, cause, why);
  KEYS(limit, implied);
}

void keys(CaseReport& x, auto&& key) {
  key("case", x.name, true);
  ALWAYS(op, status, tensors);
  KEYS(variant, message, printed, precision, findings, checks, sequence_starts, index, shrunk, after, where,
       needs, cause, fix, replay, signature, duplicate, known, refusals, missing, unused_results, not_run,
       batch_dependent, configuration);
}

void keys(Table& x, auto&& key) {
  ALWAYS(title, columns, rows);
  KEYS(caption);
}

void keys(Plot& x, auto&& key) {
  ALWAYS(title, lines, step);
  KEYS(mark, limit, logarithmic);
}

// All but the cases, which are written and read one at a time.
void keys(Report& x, auto&& key) {
  ALWAYS(command, implementation, environment, settings, operators, coverage, tables, plots, notes, diagnosis,
         headline, incomplete, seconds, selection, scope);
  key("never_judged", x.gaps, true);
  ALWAYS(unverified);
}

constexpr auto kAnyKey = [](const char*, auto&, bool) {};

template <class T>
concept Record = requires(T& x) { keys(x, kAnyKey); };
template <class T>
concept Map = requires { typename T::mapped_type; };
template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;
template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

// A number that is not finite is written as null. Listing a record's keys does not change it.
template <class T>
Json encode(const T& value) {
  if constexpr (Record<T>) {
    static const Json defaults = [] {
      Json all;
      T blank;
      keys(blank, [&](const char* name, const auto& member, bool) { all[name] = encode(member); });
      return all;
    }();
    Json object = Json::object();
    keys(const_cast<T&>(value), [&](const char* name, const auto& member, bool always) {
      if (Json json = encode(member); always || json != defaults[name]) object[name] = std::move(json);
    });
    return object;
  } else if constexpr (Optional<T>) {
    return value ? encode(*value) : Json();
  } else if constexpr (Map<T>) {
    Json object = Json::object();
    for (const auto& [key, item] : value) object[key] = encode(item);
    return object;
  } else if constexpr (List<T>) {
    return Json(mapped(value, encode<typename T::value_type>));
  } else if constexpr (std::same_as<T, Status>) {
    return name_of(value);
  } else if constexpr (std::same_as<T, float>) {
    return std::strtod(fmt::format("{}", value).c_str(), nullptr);  // 0.1, not 0.10000000149011612
  } else {
    return value;
  }
}

void expect(bool holds, const Json& json, std::string_view what) {
  if (!holds) throw not_a_report(fmt::format("{:.60} stands where {} belongs.", to_text(json), what));
}

template <class T>
void decode(const Json& json, T& value) {
  if constexpr (Record<T>) {
    expect(json.is_object(), json, "an object");
    keys(value, [&](const char* name, auto& member, bool) {
      if (const auto found = json.find(name); found != json.end()) decode(*found, member);
    });
  } else if constexpr (Optional<T>) {
    if (!json.is_null()) decode(json, value.emplace());
  } else if constexpr (Map<T>) {
    expect(json.is_object(), json, "an object");
    for (const auto& [key, item] : json.items()) decode(item, value[key]);
  } else if constexpr (List<T>) {
    expect(json.is_array(), json, "a list");
    for (const Json& item : json) decode(item, value.emplace_back());
  } else if constexpr (std::same_as<T, Status>) {
    const std::string_view* name = find_in(kStatusNames, json.is_string() ? json.get<std::string>() : "");
    if (name == nullptr) throw not_a_report(fmt::format("{:.60} is not a status.", to_text(json)));
    value = static_cast<Status>(name - kStatusNames.data());
  } else if constexpr (std::floating_point<T>) {
    expect(json.is_number() || json.is_null(), json, "a number");
    value = json.is_null() ? std::numeric_limits<T>::infinity() : json.get<T>();
  } else if constexpr (std::same_as<T, std::string>) {
    expect(json.is_string() || json.is_null(), json, "a string");
    if (json.is_string()) json.get_to(value);
  } else {
    expect(std::same_as<T, bool> ? json.is_boolean() : json.is_number_integer(), json, "a count or a flag");
    json.get_to(value);
  }
}

bool is_consistent(const ErrorMap& map) {
  constexpr int64_t kLargest = int64_t{1} << 31;
  const auto within = [](int64_t size, int64_t least) { return size >= least && size < kLargest; };
  return within(map.heads, 0) && within(map.positions, 0) && within(map.positions_per_cell, 1) &&
         map.heads * map.columns() == std::ssize(map.cells);
}

CaseReport decode_case(const Json& json) {
  CaseReport report;
  decode(json, report);
  if (!json.contains("case") || !json.contains("status"))
    throw not_a_report("a case lacks 'case' or 'status'.");
  for (const TensorVerdict& tensor : report.tensors) {
    if (!tensor.map.cells.empty() && !is_consistent(tensor.map)) {
      throw not_a_report(fmt::format("the map of '{}' does not have the size that it states.", tensor.name));
    }
  }
  return report;
}

}  // namespace

std::string to_json(const Report& report) {
  std::string text =
      fmt::format("{{\"schema\": {}, \"verdict\": \"{}\",\n", kSchema, name_of(report.verdict()));
  text += fmt::format(" \"conclusion\": {},\n", to_text(Json(conclusion(report))));
  keys(const_cast<Report&>(report), [&](const char* name, const auto& member, bool) {
    text += fmt::format(" \"{}\": {},\n", name, to_text(encode(member)));
  });
  const auto line = [](const CaseReport& c) { return "\n  " + to_text(encode(c)); };
  return text + " \"cases\": [" + joined(mapped(report.cases, line), ",") + "\n ]}\n";
}

Report parse_report(std::string_view text) {
  // Each case is converted as it is parsed, and dropped from the tree, which would be ten times its size.
  Report report;
  bool in_cases = false;
  const Json rest = parse_json(text, [&](int depth, Json::parse_event_t event, Json& parsed) {
    if (depth == 1 && event == Json::parse_event_t::key) in_cases = parsed == "cases";
    if (!in_cases || depth != 2 || event != Json::parse_event_t::object_end) return true;
    report.cases.push_back(decode_case(parsed));
    return false;
  });
  if (!rest.is_object() || !rest.contains("schema") || !rest.contains("cases") ||
      rest["cases"] != Json::array()) {
    throw not_a_report("it lacks 'schema', or a list of cases.");
  }
  if (rest["schema"] != kSchema) {
    throw InputError(fmt::format("the report has schema {:.20}", to_text(rest["schema"])),
                     fmt::format("this release reads schema {}.", kSchema), "upgrade fla-verify.");
  }
  decode(rest, report);
  return report;
}

Report read_report(const std::filesystem::path& path) {
  const std::string text = read_text(path);
  try {
    return parse_report(text);
  } catch (const InputError& error) {
    throw error.within(path.string());
  }
}

}  // namespace fla_verify
