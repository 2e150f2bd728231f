// Dumps of serving engines' calls.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "reference/core/serving.h"
#include "verify/formats/files/binding_steps.h"
#include "verify/formats/files/names.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

Tensor with_leading(const Tensor& tensor, int replaced, Shape leading) {
  leading.insert(leading.end(), tensor.shape().begin() + replaced, tensor.shape().end());
  return tensor.reshaped(leading);
}

Tensor merged_rows(const Tensor& tensor) {
  return with_leading(tensor, 2, {tensor.shape()[0] * tensor.shape()[1]});
}

// Where each of the B T tokens lies in a table [rows, drafts]. Empty if the table is too small. Padding gets
// the first place.
std::vector<int64_t> places_in(const Shape& table, const std::vector<double>& offsets,
                               const std::vector<double>& rows, int64_t tokens) {
  if (rows.size() + 1 != offsets.size() || table[0] == 0 || table[1] == 0) return {};
  std::vector<int64_t> places;
  for (size_t n = 0; n < rows.size(); ++n) {
    const double length = offsets[n + 1] - offsets[n];
    if (!(length >= 0 && length <= static_cast<double>(table[1]) && rows[n] < static_cast<double>(table[0])))
      return {};
    const int64_t first = static_cast<int64_t>(std::max(rows[n], 0.0)) * table[1];
    for (int64_t t = 0; t < static_cast<int64_t>(length) && std::ssize(places) < tokens; ++t)
      places.push_back(first + t);
  }
  places.resize(tokens);
  return places;
}

void file_by_token(Bound& bound, const std::string& name, const StoredTensor* draft_rows) {
  Tensors& tensors = bound.contents.tensors;
  const InputSpec& first = bound.op->inputs.front();
  const Tensor& main = tensors.at(first.name);
  Tensor& tensor = tensors.at(name);
  if (main.rank() != std::ssize(first.axes) || main.size() == 0 ||
      axes_of(*bound.op, name, tensor.rank()).empty())
    return;
  const int64_t batch = main.shape()[0], tokens = main.shape()[1];
  if (draft_rows == nullptr && tensor.shape()[0] == batch && tensor.shape()[1] == tokens) return;

  std::vector<double> offsets;
  for (int64_t b = 0; b <= batch; ++b) offsets.push_back(static_cast<double>(b * tokens));
  if (const auto packed = tensors.find(offsets_input().name); packed != tensors.end())
    offsets = packed->second.values();
  std::vector<double> rows(std::max<size_t>(offsets.size(), 1) - 1);
  std::iota(rows.begin(), rows.end(), 0);
  if (draft_rows != nullptr) rows = draft_rows->load().values();
  rows.resize(std::min(rows.size(), offsets.size() - 1));  // engines pass the whole of a fixed buffer

  const std::vector<int64_t> places = places_in(tensor.shape(), offsets, rows, batch * tokens);
  if (places.empty()) return;
  bound.notes.push_back(fmt::format("{} has shape {}, and is read with a row for each sequence{}", name,
                                    to_string(tensor.shape()),
                                    draft_rows == nullptr ? "" : fmt::format(", chosen by {}", kDraftRows)));
  tensor = with_leading(merged_rows(tensor).take(0, places), 1, {batch, tokens});
}

void infer(Bound& bound, const std::string& option, std::string_view value, const std::string& evidence) {
  if (bound.op->find_option(option) != nullptr && bound.contents.metadata.try_emplace(option, value).second)
    bound.notes.push_back(
        fmt::format("{}={} is inferred, since {}; --set says otherwise", option, value, evidence));
}

// Engines' fused kernels call it b, and have no flag.
void infer_logit(Bound& bound) {
  const InputSpec *step = bound.op->find_input(Role::step), *rate = bound.op->find_input(Role::gate_rate);
  if (step == nullptr || rate == nullptr || !bound.origins.contains(step->name) ||
      !bound.origins.contains(rate->name) || leaf_of(bound.origins.at(step->name)) != "b")
    return;
  const std::vector<double> values = bound.contents.tensors.at(step->name).values();
  if (std::ranges::any_of(values, [](double b) { return b < 0 || b > 2; }))
    infer(bound, step->raw_when, "true", "b has values outside [0, 2] beside a raw gate");
}

// Engines update a state in place, so one that is saved after the call is no longer what the call read.
void note_overwritten_state(Bound& bound, const OutputSpec& output, const Tensor& after) {
  const auto before = bound.contents.tensors.find(output.resumes);
  if (before == bound.contents.tensors.end() || !before->second.identical(after)) return;
  bound.notes.push_back(
      fmt::format("{0} equals {1}. If the kernel updates it in place, save a copy of {0} before the call",
                  output.resumes, output.name));
}

}  // namespace

void restore_stored_states(Bound& bound, const Dump& dump) {
  const auto* rows =
      first_where(dump.tensors, [](const auto& entry) { return leaf_of(entry.first) == kDraftRows; });
  for (auto& [name, tensor] : bound.contents.tensors) {
    const InputSpec* input = bound.op->find_input(name);
    const OutputSpec* output = bound.op->find_output(name);
    if (input != nullptr && input->serving && input->axes.front() == "B") file_by_token(bound, name, nullptr);
    if (output == nullptr || !output->serving) continue;
    if (output->axes.front() == "B") {
      if (tensor.rank() + 1 == std::ssize(output->axes) &&
          tensor.rank() == bound.contents.tensors.at(bound.op->inputs.front().name).rank())
        tensor = with_leading(tensor, 0, {1});
      file_by_token(bound, name, rows == nullptr ? nullptr : &rows->second);
    } else if (tensor.rank() == std::ssize(output->axes) + 1) {
      tensor = merged_rows(tensor);
    }
  }
}

void infer_engine_options(Bound& bound) {
  for (const OutputSpec& output : bound.op->outputs) {
    const auto found = bound.contents.tensors.find(output.name);
    if (found == bound.contents.tensors.end() || (!output.serving && output.resumes.empty())) continue;
    note_overwritten_state(bound, output, found->second);
    const DType dtype = found->second.dtype();
    if (is_floating(dtype) && size_of(dtype) < size_of(DType::fp32) && output.when != kOutputChunkStates)
      infer(bound, kStateDtype, name_of(dtype), output.name + " has that type");
    const OptionSpec* flag = bound.op->find_option(output.when);
    if (output.serving && flag != nullptr && flag->kind == OptionKind::flag)
      infer(bound, flag->name, "true", "there is " + output.name);
  }
  infer_logit(bound);
}

}  // namespace fla_verify
