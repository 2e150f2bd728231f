#include "verify/execute/reference_plugins.h"

#include <list>
#include <mutex>
#include <span>
#include <vector>

#include "reference/core/evaluate.h"
#include "reference/core/parallel.h"
#include "reference/core/serving.h"
#include "verify/plugin/host_call.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

Tensors evaluate_rounded(const Call& call) {
  return evaluate_chunked(call, {.kind = Rounding::Kind::nearest, .precision = call.default_precision()});
}

// Writes the results of narrow head `h` to their part of the buffers.
void write_group(const Call& whole, int64_t h, const Tensors& results, const FlaCall& call) {
  for (const FlaTensor& entry : std::span(call.tensors, call.tensor_count)) {
    const auto result = results.find(entry.name);
    if ((entry.access & FLA_WRITE) == 0 || result == results.end()) continue;
    const Field& field = *whole.find_field(entry.name);
    const int axis = field.head_axis();
    DLTensor part = entry.tensor;
    Shape shape(part.shape, part.shape + part.ndim);
    shape.at(axis) /= whole.groups();
    part.shape = shape.data();
    part.data =
        static_cast<std::byte*>(part.data) + h * shape[axis] * part.strides[axis] * (part.dtype.bits / 8);
    write_tensor(result->second, part);
  }
}

// A large call goes group by group, so that its results never all exist in float64.
template <Tensors (*evaluate)(const Call&)>
int step(const FlaCall* call) {
  constexpr int64_t kLargeElements = 1 << 24;
  constexpr double kMemoryBytes = 0.55e9;
  try {
    const Call whole = read_call(*call);
    int64_t elements = 0;
    for (const Field& field : whole.results()) elements += element_count(field.shape);
    const int threads = affordable_threads(whole, kMemoryBytes);
    if (elements < kLargeElements || whole.groups() < std::max(threads, 2)) {
      write_results(evaluate(whole), *call);
    } else {
      parallel_for(whole.groups(), threads,
                   [&](int64_t h) { write_group(whole, h, evaluate(whole.group(h)), *call); });
    }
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

std::string every_serving_feature() {
  std::vector<std::string> names;
  for (const Operator* op : operators()) {
    for (const std::string& name : serving_features(*op)) add_new(names, name);
  }
  return joined(names, ",");
}

// It lists the operators that are registered by now, so each call makes a new one.
template <Tensors (*evaluate)(const Call&), int32_t precision>
const FlaPlugin* describe(const char* variant) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  static std::list<std::pair<std::vector<FlaVariant>, FlaPlugin>> made;
  static const std::string serving = every_serving_feature();
  auto& [variants, plugin] = made.emplace_back();
  for (const Operator* op : operators()) variants.push_back({op->name.c_str(), variant});
  plugin = {.size = sizeof(FlaPlugin),
            .version = FLA_PLUGIN_VERSION,
            .name = "fla-verify " FLA_VERIFY_VERSION,
            .device_type = kDLCPU,
            .variants = variants.data(),
            .variant_count = variants.size(),
            .plan = plan<precision>,
            .forward = step<evaluate>,
            .backward = step<evaluate>,
            .serving = serving.c_str()};
  return &plugin;
}

}  // namespace

const FlaPlugin* cpu_plugin() { return describe<evaluate_rounded, FLA_PRECISION_DEFAULT>("chunk"); }

const FlaPlugin* oracle_plugin() { return describe<evaluate_oracle, FLA_PRECISION_FP64>("definition"); }

}  // namespace fla_verify
