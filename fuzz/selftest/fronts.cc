#include "fuzz/selftest/fronts.h"

#include <algorithm>

#include "verify/cases/limits.h"
#include "verify/check/models.h"

namespace fla_verify::selftest {
namespace {

constexpr std::string_view kTokens = "T > 1", kBackward = "gradients", kFinerType = "a finer type",
                           kShortType = "a 16-bit type", kUnequal = "K ≠ V", kOddSize = "an odd size",
                           kWide = "a size > 128";

// Each follows from where the mistake is planted. A kind that is not listed must be caught behind every
// front.
constexpr std::pair<std::string_view, std::string_view> kNeeds[] = {{"overread", kOddSize},
                                                                    {"overwrite", kBackward},
                                                                    {"unwritten-memory", kTokens},
                                                                    {"sign-as-mask", kTokens},
                                                                    {"factored-decay-range", kTokens},
                                                                    {"sum-cancellation", kBackward},
                                                                    {"sum-cancellation", kFinerType},
                                                                    {"rounded-cancellation", kBackward},
                                                                    {"rounded-cancellation", kShortType},
                                                                    {"unstable-inverse", kTokens},
                                                                    {"narrow-intermediate", kFinerType},
                                                                    {"carry-decay", kTokens},
                                                                    {"kv-axis-mixup", kBackward},
                                                                    {"kv-axis-mixup", kUnequal},
                                                                    {"split-reduction", kBackward},
                                                                    {"sync-hazard", kTokens},
                                                                    {"config-dependent", kBackward},
                                                                    {"config-dependent", kWide},
                                                                    {"option-path", kBackward}};

// Declines what lies outside some limits, without telling what they are.
class Declining : public Implementation {
 public:
  Declining(std::shared_ptr<Implementation> kernel, const std::string& limits)
      : kernel_(std::move(kernel)), limits_(find_operator(kFrontOperator), {limits}) {}

  const ImplementationInfo& info() override { return kernel_->info(); }
  void restart() override { kernel_->restart(); }

  Run run(const Call& call, const RunSettings& settings) override {
    if (limits_.broken_by(traits_of(call, settings.layout)) == nullptr) return kernel_->run(call, settings);
    return {.outcome = Run::Outcome::unsupported, .variant = settings.variant, .message = "not supported"};
  }

 private:
  std::shared_ptr<Implementation> kernel_;
  Limits limits_;
};

}  // namespace

const std::vector<Front>& fronts() {
  static const std::vector<Front> all{
      {.name = "bf16, K = V = 128",
       .refused = "dtype=bf16 K=128 V=128",
       .lacks = {kFinerType, kUnequal, kOddSize, kWide}},
      {.name = "fp32, K = V", .refused = "dtype=fp32 K=V", .lacks = {kUnequal, kShortType}},
      {.name = "forward, T = 1", .declared = "T<=1 without=gradients", .lacks = {kTokens, kBackward}},
      {.name = "--model", .model = "qwen3-next-80b/8", .lacks = {kUnequal, kOddSize, kWide}}};
  return all;
}

std::string_view hidden_by(const Front& front, std::string_view kind) {
  for (const auto& [needy, need] : kNeeds) {
    if (needy == kind && std::ranges::count(front.lacks, need) > 0) return need;
  }
  return "";
}

Opener behind(const Front& front, Opener open, RunPlan& plan) {
  if (!front.declared.empty()) plan.check.limits = {front.declared};
  if (!front.model.empty()) use_model(front.model, plan);
  if (front.refused.empty()) return open;
  return [&front, open = std::move(open)](int index, int threads) {
    return std::make_shared<Declining>(open(index, threads), front.refused);
  };
}

}  // namespace fla_verify::selftest
