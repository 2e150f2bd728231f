#include <fmt/format.h>

#include "reference/tensor/error.h"
#include "tools/cli/command.h"
#include "verify/cases/keys.h"
#include "verify/cases/regimes.h"
#include "verify/check/checker/law_checks.h"
#include "verify/check/models.h"
#include "verify/execute/implementation.h"
#include "verify/formats/conventions/convention.h"
#include "verify/judge/laws/laws.h"
#include "verify/report/terminal.h"
#include "verify/text/lists.h"

namespace fla_verify::cli {
namespace {

std::string listed(const Words& words) { return joined(words, ", "); }

Table operator_table() {
  Table table{"Operators", "`fla-verify list OP` shows one operator's tensors and case keys."};
  table.columns = {"name", "computes"};
  for (const Operator* op : operators()) {
    table.rows.push_back(
        {op->name + (op->aliases.empty() ? "" : " (" + listed(op->aliases) + ")"), op->summary});
  }
  return table;
}

Table implementation_table() {
  Table table{"Implementations", "", {"--impl", "is"}};
  for (const ImplementationForm& form : implementation_forms())
    table.rows.push_back({form.name, form.summary});
  return table;
}

Table regime_table() {
  Table table{"Regimes",
              "The first of each key is its default. Other people's kernels meet those marked * only with "
              "--extreme."};
  table.columns = {"in a case line", "gives"};
  for (const RegimeKey& key : regime_keys()) {
    for (const Regime& regime : key.regimes) {
      table.rows.push_back(
          {fmt::format("{}={}{}", key.name, regime.name, regime.extreme ? " *" : ""), regime.summary});
    }
  }
  return table;
}

Table layout_table() {
  Table table{"Layouts", "", {"in a case line", "gives"}};
  for (const LayoutInfo& layout : layouts()) table.rows.push_back({"layout=" + layout.name, layout.summary});
  return table;
}

Table law_table() {
  Table table{"Laws", "", {"--laws", "no result changes when"}};
  table.rows.push_back({kRepeatability, "the call is repeated amid other memory contents"});
  for (const Law& law : laws()) table.rows.push_back({law.name, law.condition});
  return table;
}

Table convention_table() {
  Table table{"Conventions", "Presets come first. Of each setting, the first value is the default."};
  table.columns = {"--convention", "means"};
  for (const ConventionPreset& preset : convention_presets()) {
    table.rows.push_back(
        {preset.name, fmt::format("{}, as in {}", preset.settings.empty() ? "the defaults" : preset.settings,
                                  preset.source)});
  }
  for (const ConventionSetting& setting : convention_settings()) {
    for (const auto& [value, meaning] : setting.values)
      table.rows.push_back({setting.key + "=" + value, meaning});
  }
  return table;
}

Table model_table() {
  Table table{"Models", "NAME/8 takes an eighth of the heads.", {"--model", "gives"}};
  for (const Model& model : models())
    table.rows.push_back({listed(model.names), model.op + " " + model.keys()});
  return table;
}

Table mutant_table() {
  Table table{"Mutants", "Each has one planted fault.", {"--impl"}};
  for (const std::string& kind : mutant_kinds()) table.rows.push_back({"mutant:" + kind});
  return table;
}

Table tensor_table(const Operator& op) {
  Table table{op.name + ": " + op.summary,
              op.has_backward ? "The gradient of x, in or out, is dx." : "It has no backward."};
  table.columns = {"tensor", "axes", "type", "is"};
  for (const InputSpec& input : op.inputs) {
    const std::string channel = input.channel_axis.empty() ? "" : fmt::format("(, {})", input.channel_axis);
    table.rows.push_back({input.name, fmt::format("[{}{}]", listed(input.axes), channel), input.type,
                          input.presence == Presence::required ? "input" : "optional input"});
  }
  for (const OutputSpec& output : op.outputs) {
    table.rows.push_back(
        {output.name, fmt::format("[{}]", listed(output.axes)),
         op.find_input(output.type) != nullptr ? "as " + output.type : output.type,
         output.when.empty() ? "output" : "output, with " + describe_condition(op, output.when)});
  }
  return table;
}

Table key_table(const Operator& op) {
  Table table{"Case keys of " + op.name, "", {"key", "default", "means"}};
  for (const CaseKey& key : case_keys(op)) {
    const bool closed = key.kind != CaseKey::Kind::option && !key.choices.empty();
    table.rows.push_back(
        {key.name, key.default_text, key.summary + (closed ? ": " + listed(key.choices) : "")});
  }
  return table;
}

Table key_overview() {
  Table table{"Case keys", "", {"key", "of"}};
  std::vector<std::string> seen;
  for (const Operator* op : operators()) {
    for (const CaseKey& key : case_keys(*op)) {
      if (contains(seen, key.name)) continue;
      const auto has_key = [&](const Operator* user) { return find_key(*user, key.name) != nullptr; };
      const Words users = mapped(filtered(operators(), has_key), &Operator::name);
      table.rows.push_back(
          {seen.emplace_back(key.name), users.size() == operators().size() ? "all" : listed(users)});
    }
  }
  return table;
}

struct Topic {
  std::string name;
  Table (*table)();
};

const std::vector<Topic> kTopics{
    {"operators", operator_table},     {"keys", key_overview},    {"implementations", implementation_table},
    {"regimes", regime_table},         {"layouts", layout_table}, {"laws", law_table},
    {"conventions", convention_table}, {"models", model_table},   {"mutants", mutant_table}};

std::vector<Table> tables_about(const std::string& name) {
  std::vector<std::string> names;
  for (const Topic& topic : kTopics) {
    if (topic.name == name) return {topic.table()};
    names.push_back(topic.name);
  }
  for (const Operator* op : operators()) {
    if (op->name == name || contains(op->aliases, name)) return {tensor_table(*op), key_table(*op)};
    names.push_back(op->name);
  }
  throw InputError(fmt::format("there is no topic '{}'.", name), "list takes a topic or an operator.",
                   suggest(name, names));
}

const Flag kTopic{"TOPIC", Flag::list, "An operator, or a section such as regimes."};

int list(const Arguments& arguments) {
  std::vector<Table> tables;
  for (const std::string& topic :
       arguments.has(kTopic) ? arguments.list(kTopic) : mapped(kTopics, &Topic::name))
    append(tables, tables_about(topic));
  for (const Table& table : tables) fmt::print("{}\n", to_terminal(table));
  return 0;
}

const Command list_command("list", 200, "Show operators, case keys, implementations, regimes and mutants.",
                           {{kTopic}}, list);

}  // namespace
}  // namespace fla_verify::cli
