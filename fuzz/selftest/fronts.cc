#include "fuzz/selftest/trials.h"
#include "verify/cases/limits.h"
#include "verify/check/models.h"
#include "verify/text/lists.h"

namespace fla_verify::selftest {
namespace {

constexpr std::string_view kTokens = "T > 1", kBackward = "gradients", kFinerType = "a finer type",
                           kShortType = "a 16-bit type", kUnequal = "K ≠ V", kOddSize = "an odd size",
                           kWide = "a size > 128";

// Each follows from where the mistake is planted. A kind that is not listed must be caught behind every
// front.
const std::vector<std::pair<std::string_view, std::vector<std::string_view>>> kNeededBy = {
    {kOddSize, {"overread"}},
    {kTokens,
     {"unwritten-memory", "sign-as-mask", "factored-decay-range", "unstable-inverse", "carry-decay",
      "sync-hazard", "tree-as-chain", "early-checkpoint"}},
    {kBackward,
     {"overwrite", "sum-cancellation", "rounded-cancellation", "kv-axis-mixup", "split-reduction",
      "config-dependent", "option-path"}},
    {kFinerType, {"sum-cancellation", "narrow-intermediate"}},
    {kShortType, {"rounded-cancellation"}},
    {kUnequal, {"kv-axis-mixup"}},
    {kWide, {"config-dependent"}}};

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

std::string_view Front::hides(std::string_view kind) const {
  for (const auto& [need, kinds] : kNeededBy) {
    if (contains(kinds, kind) && contains(lacks, need)) return need;
  }
  return "";
}

Opener Front::cover(Opener open, RunPlan& plan) const {
  if (!declared.empty()) plan.check.limits = {declared};
  if (!model.empty()) use_model(model, plan);
  if (refused.empty()) return open;
  return [this, open = std::move(open)](int index, int threads) {
    return std::make_shared<Declining>(open(index, threads), refused);
  };
}

}  // namespace fla_verify::selftest
