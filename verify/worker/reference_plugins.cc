#include "verify/worker/reference_plugins.h"

#include <vector>

#include "reference/core/evaluate.h"
#include "verify/plugin/host_call.h"

namespace fla_verify {
namespace {

Tensors evaluate_rounded(const Call& call) {
  return evaluate_chunked(call, {.kind = Rounding::Kind::nearest, .precision = call.default_precision()});
}

template <Tensors (*evaluate)(const Call&)>
int step(const FlaCall* call) {
  try {
    write_results(evaluate(read_call(*call)), *call);
    return FLA_OK;
  } catch (const std::exception& error) {
    return reply_with(*call, FLA_ERROR, error.what());
  }
}

template <int32_t precision>
int plan(const FlaCall* /*call*/, FlaPlan* plan) {
  plan->precision = precision;
  return FLA_OK;
}

std::vector<FlaVariant> every_operator(const char* name) {
  std::vector<FlaVariant> variants;
  for (const Operator* op : operators()) variants.push_back({op->name.c_str(), name});
  return variants;
}

template <Tensors (*evaluate)(const Call&), int32_t precision>
const FlaPlugin* describe(const char* variant) {
  static const std::vector<FlaVariant> variants = every_operator(variant);
  static const FlaPlugin plugin = {.size = sizeof(FlaPlugin),
                                   .version = FLA_PLUGIN_VERSION,
                                   .name = "fla-verify " FLA_VERIFY_VERSION,
                                   .device_type = kDLCPU,
                                   .variants = variants.data(),
                                   .variant_count = variants.size(),
                                   .plan = plan<precision>,
                                   .forward = step<evaluate>,
                                   .backward = step<evaluate>};
  return &plugin;
}

}  // namespace

const FlaPlugin* cpu_plugin() { return describe<evaluate_rounded, FLA_PRECISION_DEFAULT>("chunk"); }

const FlaPlugin* oracle_plugin() { return describe<evaluate_oracle, FLA_PRECISION_FP64>("definition"); }

}  // namespace fla_verify
