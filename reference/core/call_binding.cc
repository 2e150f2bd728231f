// Binds tensors and options to an operator's description, and says what is wrong when they do not fit.
#include <fmt/format.h>

#include <algorithm>

#include "reference/core/call.h"
#include "reference/core/domain.h"
#include "reference/core/serving.h"
#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

std::string axes_text(const std::vector<std::string>& axes) {
  return fmt::format("[{}]", fmt::join(axes, ", "));
}

void check_names(const Operator& op, const Tensors& tensors) {
  std::vector<std::string> names;
  names.reserve(op.inputs.size() + op.outputs.size());
  for (const InputSpec& spec : op.inputs) names.push_back(spec.name);
  if (op.has_backward) {
    for (const OutputSpec& spec : op.outputs) {
      if (!spec.serving) names.push_back("d" + spec.name);
    }
  }
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::count(names, name) > 0) continue;
    throw InputError(fmt::format("the tensor '{}' is not known.", name),
                     "it is neither an input nor a cotangent of this operator.", suggest(name, names));
  }
}

void check_kind(const std::string& name, const Tensor& tensor, bool index) {
  if (is_floating(tensor.dtype()) != index) return;
  const std::string problem = fmt::format("{} has dtype {}.", name, name_of(tensor.dtype()));
  if (index) throw InputError(problem, name + " holds indices.", "store it as int32 or int64.");
  throw InputError(problem, name + " holds real numbers.", "store it as bf16, fp16, fp32 or fp64.");
}

Field input_field(const Call& call, const InputSpec& spec, const Tensor& tensor) {
  Field field{spec.name, Field::Kind::input, spec.axes, tensor.shape(), tensor.dtype(), &spec};
  if (spec.role == Role::slots && call.serving() && call.holds(kAcceptedTokens)) field.axes.emplace_back("S");
  const std::vector<std::string> axes = field.axes;
  if (!spec.channel_axis.empty() && tensor.shape().size() == spec.axes.size() + 1) {
    field.axes.push_back(spec.channel_axis);
  }
  if (field.axes.size() != field.shape.size()) {
    throw InputError(
        fmt::format("{} has rank {}, with shape {}.", spec.name, tensor.rank(), to_string(field.shape)),
        fmt::format("{} has {} axes: {}.", spec.name, axes.size(), axes_text(axes)),
        fmt::format("reshape it to {}, keeping axes of size 1.", axes_text(axes)));
  }
  check_kind(spec.name, tensor, spec.is_index() || spec.type == name_of(DType::int64));
  if (is_fp8(field.dtype) && spec.role != Role::state) {
    throw InputError(fmt::format("{} has dtype {}.", spec.name, name_of(field.dtype)),
                     "only states are kept in fp8.", "store it as bf16, fp16, fp32 or fp64.");
  }
  return field;
}

void check_needs(const Call& call, const std::string& name, const std::vector<Condition>& needs) {
  for (const Condition& need : needs) {
    if (call.holds(need)) continue;
    const std::string needed = describe_condition(call.op(), need);
    throw InputError(fmt::format("{} needs {}.", name, needed), "it has no meaning otherwise.",
                     fmt::format("make the call with {}, or leave {} out.", needed, name));
  }
}

std::vector<Sequence> packed_sequences(const std::string& name, const Tensor& offsets, int64_t batch,
                                       int64_t tokens) {
  const std::string fix =
      "pass the running sum of the sequence lengths, from 0: lengths 3 and 5 give [0, 3, 8].";
  if (batch != 1) {
    throw InputError(fmt::format("{} is given, but the batch size is {}.", name, batch),
                     "packed sequences lie one after another in a single batch entry.",
                     fmt::format("reshape the tensors to B = 1, or leave {} out.", name));
  }
  const std::vector<double> at = offsets.values();
  if (at.size() < 2) {
    throw InputError(fmt::format("{} has {} entries.", name, at.size()), "N sequences need N + 1 offsets.",
                     fix);
  }
  if (at[0] != 0) throw InputError(fmt::format("{}[0] is {}.", name, at[0]), "offsets start at 0.", fix);
  std::vector<Sequence> sequences;
  for (size_t n = 1; n < at.size(); ++n) {
    if (at[n] < at[n - 1]) {
      throw InputError(fmt::format("{}[{}] is {}, below the {} before it.", name, n, at[n], at[n - 1]),
                       "offsets never decrease.", fix);
    }
    if (at[n] > static_cast<double>(tokens)) {
      throw InputError(fmt::format("{}[{}] is {}, but there are only {} tokens.", name, n, at[n], tokens),
                       "no sequence can end past the token axis.", fix);
    }
    sequences.push_back(
        {0, static_cast<int64_t>(at[n - 1]), static_cast<int64_t>(at[n]), std::ssize(sequences)});
  }
  return sequences;
}

DType output_dtype(const Call& call, const OutputSpec& spec) {
  const OutputSpec* state = spec.serving ? &resumed_state(call.op()) : &spec;
  const bool as_state = !state->resumes.empty() && spec.type == state->type;
  if (as_state && call.pooled()) return call.tensor(state->resumes).dtype();
  if (call.default_precision() == Precision::fp64) return DType::fp64;
  if (const std::optional<DType> declared = declared_state_dtype(call); as_state && declared)
    return *declared;
  if (const Tensor* input = call.find(spec.type)) return input->dtype();
  const auto option = call.options().find(spec.type);
  return parse_dtype(option != call.options().end() ? option->second : spec.type).value();
}

void check_cotangent(const Call& call, const Field& output, const std::string& name) {
  const Tensor& tensor = call.tensor(name);
  const Condition& forward_only = call.op().forward_only_when;
  if (!forward_only.empty()) check_needs(call, name, {"!" + forward_only});
  for (const std::string& feature : serving_features(call)) {
    if (feature != kStateDtype) check_needs(call, name, {"!" + feature});
  }
  check_kind(name, tensor, false);
  if (tensor.shape() == output.shape) return;
  throw InputError(fmt::format("{} has shape {}.", name, to_string(tensor.shape())),
                   fmt::format("it is the cotangent of {}, which is {} = {}.", output.name,
                               axes_text(output.axes), to_string(output.shape)),
                   "give it that shape.");
}

}  // namespace

Call::Call(const Operator& op, Tensors tensors, const Options& options)
    : op_(&op), tensors_(std::move(tensors)) {
  try {
    check_names(op, tensors_);
    bind_options(options);
    bind_inputs();
    bind_sequences();
    bind_results();
  } catch (const InputError& error) {
    throw error.within(op.name);
  }
}

void Call::bind_options(const Options& given) {
  std::vector<std::string> names;
  for (const OptionSpec& spec : op_->options) {
    names.push_back(spec.name);
    if (!spec.default_text.empty()) options_[spec.name] = spec.default_text;
  }
  for (const auto& [name, text] : given) {
    const OptionSpec* spec = op_->find_option(name);
    if (spec == nullptr) {
      throw InputError(fmt::format("the option '{}' is not known.", name),
                       "this operator has no such option.", suggest(name, names));
    }
    options_[name] = canonical_option(*spec, text);
  }
  for (const OptionSpec& spec : op_->options) {
    if (spec.serving && options_[spec.name] == spec.default_text) options_.erase(spec.name);
  }
  for (const OptionSpec& spec : op_->options) {
    if (holds(spec.name)) check_needs(*this, spec.name, spec.needs);
  }
  const auto is_used = [&](const auto& spec) {
    return spec.serving && spec.name != kStateDtype && holds(spec.name);
  };
  serving_ = std::ranges::any_of(op_->inputs, is_used) || std::ranges::any_of(op_->options, is_used);
}

void Call::bind_inputs() {
  std::map<std::string, const Field*, std::less<>> sources;  // the tensor that first gave each axis its size
  const Field* main = nullptr;
  arguments_.reserve(op_->inputs.size() + op_->outputs.size());  // keeps those pointers valid
  for (const InputSpec& spec : op_->inputs) {
    const Tensor* tensor = find(spec.name);
    if (tensor == nullptr && spec.presence == Presence::required) {
      throw InputError(fmt::format("the input {} is missing.", spec.name),
                       "the operator cannot run without it.",
                       fmt::format("supply {} with the axes {}.", spec.name, axes_text(spec.axes)));
    }
    if (tensor == nullptr) continue;
    const Field& field = arguments_.emplace_back(input_field(*this, spec, *tensor));
    check_needs(*this, spec.name, spec.needs);
    if (spec.is_index()) continue;
    // Gates and states also arrive in a wider type: from a convention, or from the call before.
    const bool is_main = spec.type == "dtype" && spec.role != Role::gate && spec.role != Role::state;
    if (is_main && main == nullptr) main = &field;
    if (is_main && field.dtype != main->dtype) {
      throw InputError(fmt::format("{} has dtype {}, but {} has {}.", field.name, name_of(field.dtype),
                                   main->name, name_of(main->dtype)),
                       "these inputs share one type.", "cast one of them to the other's type.");
    }
    for (size_t a = 0; a < field.axes.size(); ++a) {
      const std::string& axis = field.axes[a];
      const std::string problem = fmt::format("{} has shape {}", field.name, to_string(field.shape));
      if (field.shape[a] == 0 && axis != "T") {
        throw InputError(fmt::format("{}, so {} is 0.", problem, axis), "only the token axis may be empty.",
                         fmt::format("give {} at least one entry on that axis.", field.name));
      }
      const Field& source = *sources.try_emplace(axis, &field).first->second;
      if (sizes_.try_emplace(axis, field.shape[a]).first->second == field.shape[a]) continue;
      throw InputError(fmt::format("{}, so {} is {}; but {} has shape {}, so {} is {}.", problem, axis,
                                   field.shape[a], source.name, to_string(source.shape), axis, sizes_[axis]),
                       fmt::format("{} is {} and {} is {}.", field.name, axes_text(field.axes), source.name,
                                   axes_text(source.axes)),
                       "make the sizes agree, with the axes in that order.");
    }
  }
  for (const char* axis : {"B", "T", "H"}) sizes_.try_emplace(axis, 1);
  sizes_.try_emplace(op_->wide_heads, size("H"));
  if (wide_heads() % size("H") != 0) {
    throw InputError(
        fmt::format("{} has {} heads, which is no multiple of the {} heads of {}.",
                    sources[op_->wide_heads]->name, wide_heads(), size("H"), sources["H"]->name),
        fmt::format("each of the H heads is shared by a whole number of the {} heads.", op_->wide_heads),
        fmt::format("make {} a multiple of H, with the token axis before the heads.", op_->wide_heads));
  }
  for (const OptionSpec& spec : op_->options) {
    if (spec.default_of != nullptr)
      options_.try_emplace(spec.name, fmt::format("{}", spec.default_of(*this)));
  }
  for (const OptionSpec& spec : op_->options) {
    if (!spec.divides.empty() && holds(spec.name)) check_divides(spec, word(spec.name), size(spec.divides));
  }
  for (const AxisSpec& axis : op_->sizes) {
    if (!axis.option.empty()) sizes_.try_emplace(axis.name, static_cast<int64_t>(number(axis.option)));
  }
}

void Call::bind_sequences() {
  if (packed()) {
    const std::string& name = op_->find_input(Role::offsets)->name;
    const int64_t joined = op_->offsets_span_batch ? size("B") : 1;
    sequences_ = packed_sequences(name, tensor(name), size("B") / joined, joined * size("T"));
  } else {
    for (int64_t b = 0; b < size("B"); ++b) sequences_.push_back({b, 0, size("T"), b});
  }
  const int64_t states = sizes_.try_emplace("N", std::ssize(sequences_)).first->second;
  if (!pooled() && states != std::ssize(sequences_)) {
    const Field& state = *std::ranges::find_if(arguments_, &Field::per_sequence);
    throw InputError(
        fmt::format("{} has shape {}, for {} sequences.", state.name, to_string(state.shape),
                    sequences_.size()),
        fmt::format("{} is {}, with one entry for each sequence.", state.name, axes_text(state.axes)),
        fmt::format("give it N = {}, counting empty sequences.", sequences_.size()));
  }
  if (pooled() || serving_) bind_slots();
}

void Call::bind_results() {
  for (const OutputSpec& spec : op_->outputs) {
    const std::string cotangent = "d" + spec.name;
    const Tensor* given = find(cotangent);
    if (given != nullptr) check_needs(*this, cotangent, {spec.when});
    if (!holds(spec.when)) continue;
    Field output{spec.name, Field::Kind::output, spec.axes, {}, output_dtype(*this, spec), nullptr, &spec};
    for (const std::string& axis : spec.axes) output.shape.push_back(size(axis));
    results_.push_back(output);
    if (given == nullptr) continue;
    check_cotangent(*this, output, cotangent);
    arguments_.push_back(
        {cotangent, Field::Kind::cotangent, spec.axes, output.shape, given->dtype(), nullptr, &spec});
    backward_ = true;
  }
  for (Field field : arguments_) {
    if (!backward_ || field.kind != Field::Kind::input || !is_floating(field.dtype)) continue;
    field.name = fmt::format("d{}", field.name);
    field.kind = Field::Kind::gradient;
    results_.push_back(std::move(field));
  }
}

}  // namespace fla_verify
