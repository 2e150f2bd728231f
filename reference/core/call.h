#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reference/core/operator.h"
#include "reference/core/options.h"
#include "reference/tensor/tensor.h"

namespace fla_verify {

// Tokens [begin, end) of one batch entry.
struct Sequence {
  int64_t batch = 0, begin = 0, end = 0;
  int64_t state = 0;   // its index along axis N; negative for a pool's padding, whose output is not judged
  bool fresh = false;  // it starts from zeros, whatever that state holds

  int64_t length() const { return end - begin; }
};

// One tensor that a call reads or produces, with its axes by name.
struct Field {
  enum class Kind { input, output, cotangent, gradient };

  std::string name;
  Kind kind = Kind::input;
  std::vector<std::string> axes;
  Shape shape;
  DType dtype = DType::fp32;
  const InputSpec* input = nullptr;    // of an input or its gradient
  const OutputSpec* output = nullptr;  // of an output or its cotangent

  // Positions among `axes`, or -1.
  int axis(std::string_view name) const;
  int head_axis() const;  // of H or the wide heads

  // A field is [positions, heads, sizes...]. Its positions are the B * T tokens or the N sequences; a weight
  // and its gradient have one. Without a head axis it has one head. Checkpoints have positions of
  // their own: NS, one for each sequence, or NC.
  bool per_token() const { return axis("T") >= 0 || axis("B") >= 0; }
  bool per_sequence() const { return axis("N") >= 0; }
  bool is_shared() const { return !per_token() && !per_sequence() && !holds_states(); }
  bool holds_states() const { return output != nullptr && (output->serving || !output->resumes.empty()); }
  int64_t positions() const;
  int64_t heads() const { return head_axis() < 0 ? 1 : shape[head_axis()]; }
  Shape sizes() const;

  // The positions [first, first + count) that a sequence has.
  std::pair<int64_t, int64_t> positions_of(const Sequence& sequence) const;
};

// One valid use of an operator: inputs, cotangents and options whose shapes and types agree. It is a
// backward call if it has a cotangent. Copies are cheap, and share the tensors' elements.
class Call {
 public:
  // Throws InputError for an unknown name, a missing tensor, or a wrong rank, type, size or offset.
  Call(const Operator& op, Tensors tensors, const Options& options = {});

  const Operator& op() const { return *op_; }
  const Tensors& tensors() const { return tensors_; }
  const Tensor& tensor(std::string_view name) const;
  const Tensor* find(std::string_view name) const;

  // Defaults are filled in; an option with no value is absent.
  const Options& options() const { return options_; }
  const std::string& word(std::string_view option) const;
  double number(std::string_view option) const;
  bool holds(std::string_view condition) const;  // an empty condition holds

  int64_t size(std::string_view axis) const;
  int64_t wide_heads() const { return size(op_->wide_heads); }
  int64_t group_size() const { return wide_heads() / size("H"); }
  const std::vector<Sequence>& sequences() const { return sequences_; }
  int64_t longest() const;  // of their lengths
  bool packed() const;

  // Whether states live in a pool addressed by slot. The output that `resumes` the pool is then the whole
  // pool after the call, and a kernel updates it in place.
  bool pooled() const;

  // Whether it has a serving input or option other than state_dtype. It is then forward only.
  bool serving() const { return serving_; }

  bool backward() const { return backward_; }

  // Inputs, then cotangents, in the description's order.
  const std::vector<Field>& arguments() const { return arguments_; }
  // Outputs, then (in a backward call) a gradient for every floating input.
  const std::vector<Field>& results() const { return results_; }
  const Field* find_field(std::string_view name) const;

  // That of the input type with the fewest mantissa bits. A declared state type does not count.
  Precision default_precision() const;

  // Related calls.
  Call forward_only() const;
  Call with(const Tensors& changed) const;  // replaces or adds tensors
  Call without(std::string_view tensor) const;
  Call with_option(const std::string& name, const std::string& text) const;
  Call with_final_states() const;  // turns on the flags that ask for them

  // How many independent parts the heads form: H, or 1 if all heads share some tensor of the operator.
  int64_t groups() const;
  int64_t heads_per_group() const { return wide_heads() / groups(); }
  // One of those parts, as a call.
  Call group(int64_t h) const;
  // The same part of any of this call's tensors, results included.
  Tensor group_of(const Field& field, const Tensor& tensor, int64_t h) const;

 private:
  void bind_options(const Options& given);
  void bind_inputs();
  void bind_sequences();
  void bind_slots();  // in serving.cc
  void bind_results();

  const Operator* op_;
  Tensors tensors_;
  Options options_;
  std::map<std::string, int64_t, std::less<>> sizes_;
  std::vector<Sequence> sequences_;
  std::vector<Field> arguments_, results_;
  bool backward_ = false, serving_ = false;
};

}  // namespace fla_verify
