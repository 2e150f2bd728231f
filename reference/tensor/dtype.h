// Number types: how tensors are stored, and how coarsely a kernel may round.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace fla_verify {

enum class DType { fp64, fp32, fp16, bf16, int32, int64, fp8_e4m3, fp8_e5m2 };

// Ordered from finest to coarsest. Only a stored state has one of the last two.
enum class Precision { fp64, fp32, tf32, fp16, bf16, fp8_e4m3, fp8_e5m2 };

struct Format {
  int mantissa_bits;     // stored bits: 7 for bf16
  double unit_roundoff;  // the largest relative error of rounding to nearest: 2^-8 for bf16
  double smallest_normal;
  double largest;
};

std::string_view name_of(DType dtype);
std::string_view name_of(Precision precision);

// These also take the long names: "bfloat16", "float32".
std::optional<DType> parse_dtype(std::string_view name);
std::optional<Precision> parse_precision(std::string_view name);

std::size_t size_of(DType dtype);
bool is_floating(DType dtype);
bool is_fp8(DType dtype);
Precision precision_of(DType floating);
Format format_of(Precision precision);

// Rounds to nearest, ties to even, with subnormals; overflows to infinity.
double round_to(Precision precision, double value);

}  // namespace fla_verify
