// What a binding needs to turn a plugin call into a call of the library.
#pragma once

#include <fla_plugin.h>

#include <optional>
#include <string_view>
#include <utility>

#include "gpu/tensor.h"

namespace fla_verify::gpu::plugin {

class Call {
 public:
  explicit Call(const FlaCall& call) : call_(call) {}

  std::string_view op() const { return call_.op; }

  // An absent view if the call has no such tensor. An Output converts to an Input.
  Output tensor(const char* name) const;

  // A tensor [B, T, ...] of five axes as [B * T, ...], and the stride of its batch axis.
  std::pair<Output, int64_t> merged(const char* name) const;

  std::optional<double> number(const char* name) const;
  bool flag(const char* name) const { return number(name).value_or(0) != 0; }

  bool needs_backward() const { return call_.needs_backward != 0; }
  Workspace workspace() const { return {call_.workspace, call_.workspace_bytes}; }
  Workspace saved() const { return {call_.saved, call_.saved_bytes}; }
  Stream stream() const { return static_cast<Stream>(call_.stream); }

  [[noreturn]] void refuse(const char* problem, const char* cause, const char* fix) const;

 private:
  Output view_of(const char* name, const DLTensor& given, int first_axis) const;

  const FlaCall& call_;
};

// One variant of one operator. Its functions throw Error, which the entry turns into a status and a message.
struct Binding {
  FlaVariant variant;
  void (*plan)(const Call& call, FlaPlan& plan);
  void (*forward)(const Call& call);
  void (*backward)(const Call& call);  // null if there is none
};

}  // namespace fla_verify::gpu::plugin
