#include "verify/execute/frame.h"

#include "verify/plugin/host_call.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

// 0 if the step does not see the tensor.
uint32_t access_of(const Call& call, const Field& field, Step step) {
  switch (field.kind) {
    case Field::Kind::input:
      return is_pool(call, field) ? FLA_READ | FLA_WRITE : FLA_READ;
    case Field::Kind::output:
      if (!updated_in_place(call, field).empty()) return FLA_READ | FLA_WRITE;
      return step == Step::backward ? FLA_READ : FLA_WRITE;
    case Field::Kind::cotangent:
      return step == Step::forward ? 0 : FLA_READ;
    default:
      return step == Step::forward ? 0 : FLA_WRITE;
  }
}

}  // namespace

std::vector<FlaOption> plugin_options(const Operator& op, const Options& options) {
  std::vector<FlaOption> converted;
  for (const auto& [name, text] : options) {
    const bool numeric =
        op.find_option(name)->kind == OptionKind::real || op.find_option(name)->kind == OptionKind::integer;
    converted.push_back(
        {name.c_str(), text.c_str(), numeric ? parse_number<double>(text).value_or(0) : text == "true"});
  }
  return converted;
}

Frame::Frame(const Call& call, const std::string& variant, Step step, Arena& arena, DLDevice device,
             void* stream)
    : options_(plugin_options(call.op(), call.options())) {
  for (const std::vector<Field>* fields : {&call.arguments(), &call.results()}) {
    for (const Field& field : *fields) {
      const uint32_t access = access_of(call, field, step);
      if (access == 0) continue;
      const Buffer& buffer = arena.buffer(field.name);
      const DLTensor tensor = {.data = reinterpret_cast<void*>(buffer.data()),
                               .device = device,
                               .ndim = static_cast<int>(field.shape.size()),
                               .dtype = to_dlpack(field.dtype),
                               .shape = extents_.emplace_back(field.shape).data(),
                               .strides = extents_.emplace_back(buffer.strides()).data()};
      tensors_.push_back({field.name.c_str(), tensor, access});
    }
  }
  call_ = {.size = sizeof(FlaCall),
           .op = call.op().name.c_str(),
           .variant = variant.c_str(),
           .tensors = tensors_.data(),
           .tensor_count = tensors_.size(),
           .options = options_.data(),
           .option_count = options_.size(),
           .needs_backward = call.backward(),
           .stream = stream,
           .message = message_.data()};
}

void Frame::set_scratch(const Block& workspace, const Block& saved) {
  call_.workspace = reinterpret_cast<void*>(workspace.data);
  call_.workspace_bytes = workspace.bytes;
  call_.saved = reinterpret_cast<void*>(saved.data);
  call_.saved_bytes = saved.bytes;
}

std::string Frame::message() const { return {message_.data(), strnlen(message_.data(), message_.size())}; }

}  // namespace fla_verify
