#include "verify/check/checker/limited.h"

#include "reference/tensor/error.h"

namespace fla_verify {

Limited::Limited(Implementation& kernel, const Operator& op, const std::vector<std::string>& common,
                 std::string autotune)
    : kernel_(kernel), autotune_(std::move(autotune)) {
  const Limits shared(op, common, Limits::Unknown::ignore);
  for (const Variant& variant : kernel.info().variants) {
    try {
      if (variant.op == op.name) limits_[variant.name] = Limits(op, variant.limits) + shared;
    } catch (const InputError& error) {
      throw error.within("the kernel's declaration");
    }
  }
}

std::optional<Run> Limited::refusal(const std::string& variant, const Traits& traits) const {
  const Limit* limit = limits(variant).broken_by(traits);
  if (limit == nullptr) return std::nullopt;
  Run run{.outcome = Run::Outcome::unsupported, .variant = variant, .declared = true};
  run.message = "it is outside the declared limit " + limit->text;
  if (limit->relation == Limit::Relation::without) run.unwanted = {limit->key};
  return run;
}

Run Limited::run(const Call& call, const RunSettings& settings) {
  if (!limits(settings.variant).all().empty()) {
    Traits traits = traits_of(call, settings.layout);
    const auto [batch, groups] = settings.enlargement;
    if (batch > 0) traits.numbers["B"] = traits.numbers["N"] = {batch};
    if (groups > 0) traits.numbers[call.op().wide_heads] = {groups * call.group_size()};
    if (groups > 0) traits.numbers["H"] = {groups};
    if (std::optional<Run> refused = refusal(settings.variant, traits)) return *refused;
  }
  RunSettings chosen = settings;
  chosen.autotune = autotune_;
  return kernel_.run(call, chosen);
}

}  // namespace fla_verify
