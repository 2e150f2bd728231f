#include "reference/tensor/dtype.h"

#include <array>

#include "reference/tensor/nearest.h"

namespace fla_verify {
namespace {

struct DTypeInfo {
  std::string_view name, long_name;
  std::size_t size;
};

// In the order of the enumerations.
constexpr std::array<DTypeInfo, 8> kDTypes{{{"fp64", "float64", 8},
                                            {"fp32", "float32", 4},
                                            {"fp16", "float16", 2},
                                            {"bf16", "bfloat16", 2},
                                            {"int32", "int32", 4},
                                            {"int64", "int64", 8},
                                            {"fp8_e4m3", "float8_e4m3fn", 1},
                                            {"fp8_e5m2", "float8_e5m2", 1}}};
constexpr std::array<std::string_view, 7> kPrecisions{"fp64", "fp32",     "tf32",    "fp16",
                                                      "bf16", "fp8_e4m3", "fp8_e5m2"};
constexpr std::array<Format, 7> kFormats{{{52, 0x1p-53, 0x1p-1022, 0x1.fffffffffffffp1023},
                                          {23, 0x1p-24, 0x1p-126, 0x1.fffffep127},
                                          {10, 0x1p-11, 0x1p-126, 0x1.ffcp127},
                                          {10, 0x1p-11, 0x1p-14, 0x1.ffcp15},
                                          {7, 0x1p-8, 0x1p-126, 0x1.fep127},
                                          {3, 0x1p-4, 0x1p-6, 448},
                                          {2, 0x1p-3, 0x1p-14, 57344}}};

}  // namespace

std::string_view name_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }
std::string_view name_of(Precision precision) { return kPrecisions[static_cast<size_t>(precision)]; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (name == kDTypes[i].name || name == kDTypes[i].long_name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::optional<Precision> parse_precision(std::string_view name) {
  if (name == "tf32") return Precision::tf32;
  const std::optional<DType> dtype = parse_dtype(name);
  if (!dtype || !is_floating(*dtype) || is_fp8(*dtype)) return std::nullopt;
  return precision_of(*dtype);
}

std::size_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].size; }
bool is_floating(DType dtype) { return dtype != DType::int32 && dtype != DType::int64; }
bool is_fp8(DType dtype) { return dtype == DType::fp8_e4m3 || dtype == DType::fp8_e5m2; }

Precision precision_of(DType floating) {
  switch (floating) {
    case DType::fp32:
      return Precision::fp32;
    case DType::fp16:
      return Precision::fp16;
    case DType::bf16:
      return Precision::bf16;
    case DType::fp8_e4m3:
      return Precision::fp8_e4m3;
    case DType::fp8_e5m2:
      return Precision::fp8_e5m2;
    default:
      return Precision::fp64;
  }
}

Format format_of(Precision precision) { return kFormats[static_cast<size_t>(precision)]; }

double round_to(Precision precision, double value) {
  return precision == Precision::fp64 ? value : nearest_in(format_of(precision), value);
}

}  // namespace fla_verify
