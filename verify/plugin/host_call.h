// Between the plugin interface and this project's own types, for plugins that work in host memory.
#pragma once

#include <optional>
#include <string_view>

#include "fla_plugin.h"
#include "reference/core/call.h"

namespace fla_verify {

DLDataType to_dlpack(DType dtype);
std::optional<DType> from_dlpack(DLDataType type);

int32_t to_plugin_precision(Precision precision);
std::optional<Precision> from_plugin_precision(int32_t precision);  // none for the default, or an unknown one

// A dense copy of a host tensor, and the reverse, which rounds to the target's type.
Tensor read_tensor(const DLTensor& tensor);
void write_tensor(const Tensor& values, const DLTensor& target);

// A copy of the inputs, cotangents and options of a `forward` or `backward` step. Throws InputError.
Call read_call(const FlaCall& call);

// Stores each result that this step may write.
void write_results(const Tensors& results, const FlaCall& call);

// Sets the call's message and returns `status`.
int reply_with(const FlaCall& call, int status, std::string_view message);

}  // namespace fla_verify
