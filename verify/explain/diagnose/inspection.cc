#include "verify/explain/diagnose/inspection.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "reference/core/domain.h"
#include "reference/tensor/error.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// The least, the largest and the RMS of the finite elements, and a count of the others.
std::vector<std::string> statistics(const Tensor& tensor) {
  constexpr int64_t kBlock = 4096;
  double least = std::numeric_limits<double>::infinity(), largest = -least;
  long double squares = 0;
  int64_t nans = 0, infinities = 0;
  std::vector<double> block;
  for (int64_t first = 0; first < tensor.size(); first += kBlock) {
    block.resize(std::min(kBlock, tensor.size() - first));
    tensor.read(first, block);
    for (const double x : block) {
      nans += std::isnan(x);
      infinities += std::isinf(x);
      if (!std::isfinite(x)) continue;
      least = std::min(least, x);
      largest = std::max(largest, x);
      squares += static_cast<long double>(x) * x;
    }
  }
  std::vector<std::string> bad;
  if (nans > 0) bad.push_back(with_commas(nans) + " NaN");
  if (infinities > 0) bad.push_back(with_commas(infinities) + " inf");
  const int64_t finite = tensor.size() - nans - infinities;
  const auto shown = [&](double x) {
    return finite == 0                   ? "-"
           : is_floating(tensor.dtype()) ? fmt::format("{:.3g}", x)
                                         : fmt::format("{:.0f}", x);
  };
  const auto rms = static_cast<double>(std::sqrt(squares / std::max<int64_t>(finite, 1)));
  return {shown(least), shown(largest), shown(rms), join_words(bad)};
}

Table tensors_table(const Dump& dump, const Metadata& meanings, const std::string& name) {
  Table table = {.title = name,
                 .columns = {"tensor", "read as", "type", "shape", "least", "largest", "RMS", "not finite"}};
  for (const auto& [tensor, stored] : dump.tensors) {
    table.rows.push_back({tensor, meanings.contains(tensor) ? meanings.at(tensor) : "-", stored.type,
                          to_string(stored.shape)});
    try {
      append(table.rows.back(),
             is_readable(stored.type) ? statistics(stored.load()) : std::vector<std::string>(4, "?"));
    } catch (const InputError& error) {
      throw error.within(fmt::format("{}: tensor '{}'", name, tensor));
    }
  }
  return table;
}

void add_error(const std::string& label, const InputError& error, Facts& facts) {
  facts.insert(facts.end(), {{label, error.problem()}, {"cause", error.cause()}, {"fix", error.fix()}});
}

// Returns the meaning of each of the dump's tensors that has one.
Metadata add_reading(const Dump& dump, BindSettings settings, Facts& facts) {
  const std::vector<const Operator*> likely = likely_operators(dump);
  Metadata meanings;
  std::vector<std::string> notes = dump.notes;
  try {
    if (named_operator(dump, settings) == nullptr && likely.size() == 1) {
      settings.set["op"] = likely.front()->name;
      facts.emplace_back("guess",
                         fmt::format("no operator is named, and {0} fits best; other commands need --op {0}",
                                     likely.front()->name));
    }
    const Bound bound = bind_dump(dump, settings);
    notes = bound.notes;
    for (const auto& [target, origin] : bound.origins) meanings[origin] = target;
    const CaseFile file = assemble_case(bound);
    facts.emplace_back("call", describe_call(file.call));
    facts.emplace_back("precision", name_of(file.allowed_precision()));
    std::vector<std::string> present, absent;
    for (const Field& field : file.call.results())
      (file.results.contains(field.name) ? present : absent).push_back(field.name);
    if (!present.empty()) facts.emplace_back("results", join_words(present));
    if (!absent.empty()) facts.emplace_back("absent", join_words(absent));
    if (const std::optional<InputError> error = domain_error(file.call))
      add_error("bad input", *error, facts);
  } catch (const InputError& error) {
    add_error("no call", error, facts);
  }
  for (const std::string& note : notes) facts.emplace_back("note", note);
  return meanings;
}

}  // namespace

std::string describe_call(const Call& call) {
  std::vector<std::string> axes = {"B", "T", "H"};
  std::erase_if(axes, [&](const std::string& axis) { return !call.op().has_axis(axis); });
  if (call.op().wide_heads != "H") axes.push_back(call.op().wide_heads);
  for (const AxisSpec& axis : call.op().sizes) {
    if (axis.option.empty()) axes.push_back(axis.name);
  }
  std::string text = call.op().name;
  for (const std::string& axis : axes) text += fmt::format(" {}={}", axis, call.size(axis));
  for (const auto& [option, value] : call.options()) {
    if (value != call.op().find_option(option)->default_text) text += fmt::format(" {}={}", option, value);
  }
  return call.packed()
             ? fmt::format("{}, packed as {}", text, counted(std::ssize(call.sequences()), "sequence"))
             : text;
}

Inspection inspect(const Dump& dump, const BindSettings& settings, const std::string& name) {
  Inspection found;
  found.tables.push_back(tensors_table(dump, add_reading(dump, settings, found.facts), name));
  Table values = {.columns = {"value", ""}};
  for (const auto& [key, text] : dump.values) values.rows.push_back({key, fmt::format("{:.100}", text)});
  if (!values.rows.empty()) found.tables.push_back(std::move(values));
  return found;
}

}  // namespace fla_verify
