#include "verify/report/json_report.h"

#include <fmt/format.h>

#include <cmath>
#include <concepts>
#include <limits>

#include "reference/tensor/error.h"
#include "verify/findings/conclusion.h"
#include "verify/formats/files/io.h"
#include "verify/formats/files/json.h"

namespace fla_verify {
namespace {

constexpr int kSchema = 1;

InputError not_a_report(const std::string& cause) {
  return {"this is not a report of fla-verify", cause, "pass a file that --json wrote."};
}

// Each record's keys are listed once, for writing and for reading. A key is left out when it has its
// default, unless it is marked kAlways.
constexpr bool kAlways = true;

void keys(Location& x, auto&& key) {
  key("sequence", x.sequence);
  key("head", x.head);
  key("token", x.token);
  key("row", x.row);
  key("channel", x.channel);
}

void keys(ErrorMap& x, auto&& key) {
  key("heads", x.heads);
  key("positions", x.positions);
  key("positions_per_cell", x.positions_per_cell);
  key("cells", x.cells);
}

void keys(TensorVerdict& x, auto&& key) {
  key("name", x.name, kAlways);
  key("status", x.status, kAlways);
  key("ratio", x.ratio, kAlways);
  key("test", x.test);
  key("note", x.note);
  key("first", x.first);
  key("last", x.last);
  key("worst", x.worst);
  key("failing_heads", x.failing_heads);
  key("rows", x.rows);
  key("failing_rows", x.failing_rows);
  key("blind_share", x.blind_share);
  key("relative_error", x.relative_error);
  key("precision_met", x.precision_met);
  key("map", x.map);
}

void keys(Finding& x, auto&& key) {
  key("check", x.check, kAlways);
  key("tensor", x.tensor);
  key("message", x.message, kAlways);
}

void keys(Refusal& x, auto&& key) {
  key("declined", x.declined, kAlways);
  key("taken", x.taken);
  key("message", x.message);
  key("declared", x.declared);
  key("unimplemented", x.unimplemented);
}

void keys(Gap& x, auto&& key) {
  key("op", x.op, kAlways);
  key("what", x.what, kAlways);
  key("cause", x.cause, kAlways);
  key("why", x.why, kAlways);
  key("limit", x.limit);
  key("implied", x.implied);
}

void keys(CaseReport& x, auto&& key) {
  key("case", x.name, kAlways);
  key("op", x.op, kAlways);
  key("variant", x.variant);
  key("status", x.status, kAlways);
  key("message", x.message);
  key("printed", x.printed);
  key("precision", x.precision);
  key("tensors", x.tensors, kAlways);
  key("findings", x.findings);
  key("checks", x.checks);
  key("sequence_starts", x.sequence_starts);
  key("index", x.index);
  key("shrunk", x.shrunk);
  key("after", x.after);
  key("where", x.where);
  key("needs", x.needs);
  key("cause", x.cause);
  key("fix", x.fix);
  key("replay", x.replay);
  key("signature", x.signature);
  key("duplicate", x.duplicate);
  key("known", x.known);
  key("refusals", x.refusals);
  key("missing", x.missing);
  key("unused_results", x.unused_results);
  key("not_run", x.not_run);
}

void keys(Coverage& x, auto&& key) {
  key("features", x.features, kAlways);
  key("pairs_seen", x.pairs_seen, kAlways);
  key("pairs_possible", x.pairs_possible, kAlways);
}

void keys(Table& x, auto&& key) {
  key("title", x.title, kAlways);
  key("caption", x.caption);
  key("columns", x.columns, kAlways);
  key("rows", x.rows, kAlways);
}

void keys(Plot& x, auto&& key) {
  key("title", x.title, kAlways);
  key("lines", x.lines, kAlways);
  key("step", x.step, kAlways);
  key("mark", x.mark);
  key("limit", x.limit);
  key("logarithmic", x.logarithmic);
}

// All but the cases, which are written and read one at a time.
void keys(Report& x, auto&& key) {
  key("command", x.command);
  key("implementation", x.implementation);
  key("environment", x.environment);
  key("settings", x.settings);
  key("operators", x.operators);
  key("coverage", x.coverage);
  key("tables", x.tables);
  key("plots", x.plots);
  key("notes", x.notes);
  key("diagnosis", x.diagnosis);
  key("headline", x.headline);
  key("incomplete", x.incomplete);
  key("seconds", x.seconds);
  key("selection", x.selection);
  key("scope", x.scope);
  key("never_judged", x.gaps);
  key("unverified", x.unverified);
}

struct AnyKey {
  void operator()(const char*, auto&, bool = false) const {}
};

template <class T>
concept Record = requires(T& x) { keys(x, AnyKey()); };
template <class T>
concept Map = requires { typename T::mapped_type; };
template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;
template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

template <class T>
Json encode(const T& value);

// Calls visit(name, value, always) for each key. Listing the keys does not change the record.
template <Record T>
void each_encoded(const T& record, const std::function<void(const char*, Json, bool)>& visit) {
  keys(const_cast<T&>(record),
       [&](const char* name, const auto& value, bool always = false) { visit(name, encode(value), always); });
}

template <Record T>
Json encode_record(const T& record) {
  static const Json defaults = [] {
    Json all;
    each_encoded(T(), [&](const char* name, Json value, bool) { all[name] = std::move(value); });
    return all;
  }();
  Json object = Json::object();
  each_encoded(record, [&](const char* name, Json value, bool always) {
    if (always || value != defaults[name]) object[name] = std::move(value);
  });
  return object;
}

// A number that is not finite is written as null.
template <class T>
Json encode(const T& value) {
  if constexpr (Record<T>) {
    return encode_record(value);
  } else if constexpr (Optional<T>) {
    return value ? encode(*value) : Json();
  } else if constexpr (Map<T>) {
    Json object = Json::object();
    for (const auto& [key, item] : value) object[key] = encode(item);
    return object;
  } else if constexpr (List<T>) {
    Json array = Json::array();
    for (const auto& item : value) array.push_back(encode(item));
    return array;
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

Status decode_status(const Json& json) {
  for (const Status status :
       {Status::pass, Status::fail, Status::crash, Status::timeout, Status::skipped, Status::inconclusive}) {
    if (json.is_string() && json.get_ref<const std::string&>() == name_of(status)) return status;
  }
  throw not_a_report(fmt::format("{:.60} is not a status.", to_text(json)));
}

template <class T>
void decode(const Json& json, T& value) {
  if constexpr (Record<T>) {
    expect(json.is_object(), json, "an object");
    keys(value, [&](const char* name, auto& member, bool = false) {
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
    value = decode_status(json);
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

std::string to_json_line(const CaseReport& report) { return to_text(encode(report)); }

std::string to_json(const Report& report) {
  std::string text =
      fmt::format("{{\"schema\": {}, \"verdict\": \"{}\",\n", kSchema, name_of(report.verdict()));
  text += fmt::format(" \"conclusion\": {},\n", to_text(Json(conclusion(report))));
  each_encoded(report, [&](const char* name, const Json& value, bool) {
    text += fmt::format(" \"{}\": {},\n", name, to_text(value));
  });
  text += " \"cases\": [";
  for (const CaseReport& c : report.cases) {
    text += &c == report.cases.data() ? "\n  " : ",\n  ";
    text += to_json_line(c);
  }
  text += "\n ]}\n";
  return text;
}

CaseReport parse_case_report(std::string_view line) { return decode_case(parse_json(line)); }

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
