// A case: one line of text that gives the same tensors in every release.
//
//   gated_oja_rule T=65 H=2 HV=4 K=64 V=48 dtype=bf16 gate=steep seed=7
//   based lengths=1,0,70 HQ=3 H=1 use_norm=false
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/core/call.h"
#include "verify/cases/layout.h"

namespace fla_verify {

// A larger case is refused before any memory is taken.
constexpr int64_t kLargestCount = int64_t{1} << 24;     // B, T, heads, copies; and sequences times heads
constexpr int64_t kLargestSize = 4096;                  // K, V
constexpr int64_t kLargestElements = int64_t{1} << 31;  // inputs and outputs together

// The keys that are not set have their defaults: see case_keys(). Values are kept in their standard
// spelling, so equal cases have equal lines.
class Case {
 public:
  explicit Case(const Operator& op) : op_(&op) {}

  // Throws InputError for an unknown key or value, or for keys that contradict each other.
  static Case parse(std::string_view line);

  const Operator& op() const { return *op_; }
  std::string line() const;  // omits defaults

  // Sets one key, checking that value alone. An empty value restores the default. Throws InputError.
  Case& set(std::string_view key, std::string_view value);
  Case& set(std::string_view key, int64_t value);
  Case& set_lengths(const std::vector<int64_t>& lengths);
  Case& set_present(std::string_view tensor, bool present);

  // Throws InputError if the keys contradict each other, or the case is past the size limit.
  void validate() const;
  bool valid() const;

  std::string text(std::string_view key) const;  // its value or its default
  bool is_default(std::string_view key) const;
  bool gives(std::string_view key) const { return values_.contains(key); }  // even as its default
  int64_t size(std::string_view axis) const;
  uint64_t seed() const;
  Layout layout() const;
  bool packed() const { return values_.contains("lengths"); }
  std::vector<int64_t> lengths() const;         // of every sequence, packed or not
  bool present(std::string_view tensor) const;  // an input or a cotangent
  bool holds(std::string_view condition) const;
  bool lists(std::string_view key, std::string_view tensor) const;  // as in per_channel=beta

  std::vector<std::string> axes_of(const InputSpec& input) const;
  Shape shape_of(const std::vector<std::string>& axes) const;
  DType dtype_of(const InputSpec& input) const;

  bool operator==(const Case& other) const { return line() == other.line(); }

 private:
  std::string default_text(std::string_view key) const;
  void validate_needs() const;
  void validate_size() const;

  const Operator* op_;
  std::map<std::string, std::string, std::less<>> values_;
};

// The case's tensors. Without `gradients` it has no cotangents.
Call build_call(const Case& c, bool gradients = true);

}  // namespace fla_verify
