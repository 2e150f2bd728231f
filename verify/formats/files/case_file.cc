#include "verify/formats/files/case_file.h"

#include <fmt/format.h>

#include <numeric>

#include "reference/tensor/error.h"
#include "verify/cases/size_rules.h"
#include "verify/formats/conventions/descriptions.h"
#include "verify/formats/conventions/translate.h"

namespace fla_verify {
namespace {

constexpr const char* kVersion = "1";

// A few bytes of input can imply a huge result: a state has K x V elements for each sequence and head.
constexpr double kLargestResult = int64_t{1} << 31;

std::optional<std::string> take(Metadata& metadata, const std::string& key) {
  auto node = metadata.extract(key);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

InputError unexpected_result(const Call& call, const std::string& name) {
  const std::string problem = fmt::format("the result '{}' cannot be judged", name);
  if (const OutputSpec* output = call.op().find_output(name)) {
    return {problem, fmt::format("{} gives it only when '{}' holds.", call.op().name, output->when),
            "state the options that the kernel ran with, by --set KEY=VALUE."};
  }
  if (call.find(name.substr(1)) == nullptr) {
    return {problem,
            fmt::format("it is the gradient of '{}', which is not among the inputs.", name.substr(1)),
            "save that input too, or pass --forward-only."};
  }
  return {problem, "a gradient depends on the cotangents, and there are none.",
          fmt::format("save the upstream gradient as 'd{}', or pass --forward-only.",
                      call.results().front().name)};
}

void check_size(const Call& call) {
  const auto refuse = [](const std::string& problem, std::string_view limit) {
    return InputError(problem, fmt::format("that is past the size limit of {}.", limit),
                      "check the shapes, or save fewer heads or sequences.");
  };
  for (const AxisSpec& axis : call.op().sizes) {
    if (call.size(axis.name) <= largest_size(axis)) continue;
    throw refuse(fmt::format("{} is {}", axis.name, call.size(axis.name)),
                 std::to_string(largest_size(axis)));
  }
  for (const Field& field : call.results()) {
    const double size = std::accumulate(field.shape.begin(), field.shape.end(), 1.0, std::multiplies());
    if (size <= kLargestResult) continue;
    throw refuse(fmt::format("{} would have shape {}", field.name, to_string(field.shape)), "2^31 elements");
  }
}

void check_result(const Call& call, const std::string& name, const Tensor& tensor) {
  const Field* field = call.find_field(name);
  if (field == nullptr) throw unexpected_result(call, name);
  if (tensor.shape() != field->shape) {
    throw InputError(fmt::format("the result '{}' has shape {}", name, to_string(tensor.shape())),
                     fmt::format("for these inputs it is [{}] = {}.", fmt::join(field->axes, ", "),
                                 to_string(field->shape)),
                     "save it with its axes in that order.");
  }
  if (!is_floating(tensor.dtype())) {
    throw InputError(fmt::format("the result '{}' has type {}", name, name_of(tensor.dtype())),
                     "results are floating-point numbers.", "save it in the type that the kernel returned.");
  }
}

}  // namespace

std::optional<Field::Kind> kind_of(const Operator& op, std::string_view tensor) {
  if (op.find_input(tensor) != nullptr) return Field::Kind::input;
  if (op.find_output(tensor) != nullptr) return Field::Kind::output;
  if (!tensor.starts_with('d')) return std::nullopt;
  if (op.find_output(tensor.substr(1)) != nullptr) return Field::Kind::cotangent;
  if (op.find_input(tensor.substr(1)) != nullptr) return Field::Kind::gradient;
  return std::nullopt;
}

bool is_result(const Operator& op, std::string_view tensor) {
  return kind_of(op, tensor) == Field::Kind::output || kind_of(op, tensor) == Field::Kind::gradient;
}

CaseFile assemble_case(const TensorFile& contents) {
  Metadata metadata = contents.metadata;
  if (const std::string version = take(metadata, kVersionKey).value_or(kVersion); version != kVersion) {
    throw InputError(fmt::format("the case file has format version {}", version),
                     fmt::format("this release reads version {}.", kVersion), "upgrade fla-verify.");
  }
  const std::optional<std::string> op_name = take(metadata, "op"), stated = take(metadata, "precision");
  if (!op_name) {
    throw InputError("the file names no operator", "its metadata has no key 'op'.",
                     "pass --op NAME; `fla-verify list` prints the names.");
  }
  const Operator& op = find_operator(*op_name);
  const std::optional<Precision> precision = parse_precision(stated.value_or(""));
  if (stated && !precision) {
    throw InputError(fmt::format("the precision is '{}'", *stated), "no precision has that name.",
                     suggest(*stated, {"fp64", "fp32", "tf32", "fp16", "bf16"}));
  }
  Options options;
  for (const OptionSpec& option : op.options) {
    if (const auto text = take(metadata, option.name)) options[option.name] = *text;
  }

  Tensors arguments, results;
  std::vector<std::string> notes;
  for (const auto& [name, tensor] : contents.tensors) {
    if (kind_of(op, name)) {
      (is_result(op, name) ? results : arguments)[name] = tensor;
    } else {
      notes.push_back(fmt::format("'{}' is not a tensor of {}, and is left out", name, op.name));
    }
  }
  const Convention convention = convention_of(metadata);
  Call call(kernel_description(op, convention), std::move(arguments), options);
  check_size(call);
  for (const auto& [name, tensor] : results) check_result(call, name, tensor);
  call = read_spelled_call(call, convention);
  results = read_results(call, results, convention);
  return {std::move(call), std::move(results), precision, std::move(metadata), std::move(notes)};
}

CaseFile read_case_file(const std::filesystem::path& path) {
  const TensorFile contents = read_safetensors(path);
  try {
    return assemble_case(contents);
  } catch (const InputError& error) {
    throw error.within(path.string());
  }
}

bool is_written_alike(const CaseFile& a, const CaseFile& b) {
  const Convention convention = convention_of(a.metadata);
  if (a.call.op().name != b.call.op().name || convention != convention_of(b.metadata)) return false;
  return same_arguments(spell_call(a.call, convention), spell_call(b.call, convention));
}

void write_case_file(const std::filesystem::path& path, const CaseFile& file) {
  const Convention convention = convention_of(file.metadata);
  const Call call = spell_call(file.call, convention);
  TensorFile contents = {call.tensors(), file.metadata};
  contents.tensors.merge(spell_results(file.call, file.results, convention));
  for (const auto& [name, text] : call.options()) contents.metadata[name] = text;
  contents.metadata["op"] = file.call.op().name;
  contents.metadata[kVersionKey] = kVersion;
  if (file.precision) contents.metadata["precision"] = name_of(*file.precision);
  write_safetensors(path, contents);
}

}  // namespace fla_verify
