// A call in the form that the plugin interface takes.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "fla_plugin.h"
#include "verify/execute/arena.h"

namespace fla_verify {

enum class Step { plan, forward, backward };

// Whether it is an input that the kernel updates in place.
inline bool is_pool(const Call& call, const Field& field) {
  return call.pooled() && field.kind == Field::Kind::input && field.input->role == Role::state;
}

std::vector<FlaOption> plugin_options(const Operator& op, const Options& options);  // points into `options`

// Points into the call, and into an arena that has laid the call out.
class Frame {
 public:
  Frame(const Call& call, const std::string& variant, Step step, Arena& arena, DLDevice device, void* stream);
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;

  void set_scratch(const Block& workspace, const Block& saved);
  const FlaCall& get() const { return call_; }
  std::string message() const;

 private:
  std::vector<Shape> extents_;  // shapes and strides
  std::vector<FlaTensor> tensors_;
  std::vector<FlaOption> options_;
  std::array<char, FLA_MESSAGE_BYTES> message_{};
  FlaCall call_{};
};

}  // namespace fla_verify
