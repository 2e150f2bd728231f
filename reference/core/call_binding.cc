// Binds tensors and options to an operator's description, and says what is wrong when they do not fit.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "reference/core/call.h"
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
    for (const OutputSpec& spec : op.outputs) names.push_back("d" + spec.name);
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

Field input_field(const InputSpec& spec, const Tensor& tensor) {
  Field field{spec.name, Field::Kind::input, spec.axes, tensor.shape(), tensor.dtype(), &spec};
  if (!spec.channel_axis.empty() && tensor.shape().size() == spec.axes.size() + 1) {
    field.axes.push_back(spec.channel_axis);
  }
  if (field.axes.size() != field.shape.size()) {
    throw InputError(
        fmt::format("{} has rank {}, with shape {}.", spec.name, tensor.rank(), to_string(field.shape)),
        fmt::format("{} has {} axes: {}.", spec.name, spec.axes.size(), axes_text(spec.axes)),
        fmt::format("reshape it to {}, keeping axes of size 1.", axes_text(spec.axes)));
  }
  check_kind(spec.name, tensor, spec.is_index());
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

// Negative indices mark padding, and so does the neutral one where a description has it.
void assign_slots(const InputSpec& spec, const Tensor& indices, int64_t slots,
                  std::vector<Sequence>& sequences) {
  const std::string& name = spec.name;
  if (indices.size() != std::ssize(sequences)) {
    throw InputError(
        fmt::format("{} has {} entries for {} sequences.", name, indices.size(), sequences.size()),
        "each sequence names one slot of the state pool.", "give one index each, and -1 for padding.");
  }
  std::set<double> used;
  for (int64_t n = 0; n < indices.size(); ++n) {
    const double slot = indices.get(n) == spec.neutral ? -1 : indices.get(n);
    if (slot >= static_cast<double>(slots) || (slot >= 0 && !used.insert(slot).second)) {
      throw InputError(fmt::format("{}[{}] is {}.", name, n, slot),
                       fmt::format("live slots are distinct, and below the pool's size of {}.", slots),
                       "give each sequence a slot of its own, and -1 for padding.");
    }
    sequences[n].state = slot < 0 ? -1 : static_cast<int64_t>(slot);
  }
}

DType output_dtype(const Call& call, const OutputSpec& spec) {
  if (call.default_precision() == Precision::fp64) return DType::fp64;
  if (const Tensor* input = call.find(spec.type)) return input->dtype();
  const auto option = call.options().find(spec.type);
  return parse_dtype(option != call.options().end() ? option->second : spec.type).value();
}

void check_cotangent(const Call& call, const Field& output, const std::string& name) {
  const Tensor& tensor = call.tensor(name);
  const Condition& forward_only = call.op().forward_only_when;
  if (!forward_only.empty()) check_needs(call, name, {"!" + forward_only});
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
    if (holds(spec.name)) check_needs(*this, spec.name, spec.needs);
  }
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
    const Field& field = arguments_.emplace_back(input_field(spec, *tensor));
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
  for (const AxisSpec& axis : op_->sizes) {
    if (!axis.option.empty()) sizes_.try_emplace(axis.name, static_cast<int64_t>(number(axis.option)));
  }
}

void Call::bind_sequences() {
  if (packed()) {
    const std::string& name = op_->find_input(Role::offsets)->name;
    sequences_ = packed_sequences(name, tensor(name), size("B"), size("T"));
  } else {
    for (int64_t b = 0; b < size("B"); ++b) sequences_.push_back({b, 0, size("T"), b});
  }
  const int64_t states = sizes_.try_emplace("N", std::ssize(sequences_)).first->second;
  if (pooled()) {
    const InputSpec& spec = *op_->find_input(Role::slots);
    assign_slots(spec, tensor(spec.name), states, sequences_);
  } else if (states != std::ssize(sequences_)) {
    const Field& state = *std::ranges::find_if(arguments_, &Field::per_sequence);
    throw InputError(
        fmt::format("{} has shape {}, for {} sequences.", state.name, to_string(state.shape),
                    sequences_.size()),
        fmt::format("{} is {}, with one entry for each sequence.", state.name, axes_text(state.axes)),
        fmt::format("give it N = {}, counting empty sequences.", sequences_.size()));
  }
}

void Call::bind_results() {
  for (const OutputSpec& spec : op_->outputs) {
    const std::string cotangent = "d" + spec.name;
    const Tensor* given = find(cotangent);
    if (given != nullptr) check_needs(*this, cotangent, {spec.when});
    if (!holds(spec.when)) continue;
    Field output{spec.name, Field::Kind::output, spec.axes, {}, output_dtype(*this, spec), nullptr, &spec};
    for (const std::string& axis : spec.axes) output.shape.push_back(size(axis));
    if (pooled() && !spec.resumes.empty()) output.dtype = tensor(spec.resumes).dtype();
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
