#include "fuzz/verify.h"

#include <fmt/format.h>

#include <utility>

#include "fuzz/run.h"
#include "reference/tensor/error.h"
#include "verify/check/large.h"
#include "verify/check/models.h"
#include "verify/execute/kernel.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

class HostImplementation : public Implementation {
 public:
  HostImplementation(const Operator& op, HostKernel kernel)
      : kernel_(std::move(kernel)),
        info_{.name = "a C++ function", .device = "CPU", .variants = {{op.name, "host"}}} {}

  const ImplementationInfo& info() override { return info_; }
  void restart() override {}

  Run run(const Call& call, const RunSettings& /*settings*/) override {
    Run run{.variant = info_.variants.front().name, .precision = call.default_precision()};
    try {
      run.results = answer(call);
    } catch (const std::exception& error) {
      run.outcome = dynamic_cast<const Unsupported*>(&error) != nullptr ? Run::Outcome::unsupported
                                                                        : Run::Outcome::error;
      run.message = error.what();
    }
    return run;
  }

 private:
  // Tensors share their elements, so the kernel gets copies, and its results are copied too.
  Tensors answer(const Call& call) const {
    Tensors inputs = call.tensors();
    for (auto& [name, tensor] : inputs) tensor = tensor.clone();
    const Tensors given = kernel_(call.with(inputs));
    Tensors results;
    for (const Field& field : call.results()) {
      const auto found = given.find(field.name);
      if (found == given.end()) continue;
      if (found->second.shape() != field.shape) {
        throw std::runtime_error(fmt::format("{} has shape {}, not {}", field.name,
                                             to_string(found->second.shape()), to_string(field.shape)));
      }
      results[field.name] = found->second.cast(field.dtype).clone();
    }
    return results;
  }

  HostKernel kernel_;
  ImplementationInfo info_;
};

FuzzPlan plan_for(const std::string& op, const VerifySettings& settings) {
  FuzzPlan plan;
  plan.operators = {&find_operator(op)};
  plan.check = {.gradients = settings.gradients, .convention = Convention::parse(settings.convention)};
  for (const std::string& word : words_of(settings.keys)) {
    const std::vector<std::string> pair = split(word, '=');
    if (pair.size() != 2)
      throw InputError(fmt::format("the keys have '{}'", word), "each is KEY=VALUE",
                       "write it as in dtype=fp16");
    plan.space.fixed.emplace_back(pair[0], pair[1]);
  }
  if (!settings.limits.empty()) plan.check.limits = {settings.limits};
  if (!settings.model.empty()) use_model(settings.model, plan);
  if (settings.cases > 0) plan.cases = settings.cases;
  plan.seed = settings.seed;
  plan.large = default_large_time();
  if (!settings.gradients) plan.triage.replay_flags = {"--forward-only"};
  if (!settings.limits.empty()) append(plan.triage.replay_flags, {"--limit", settings.limits});
  return plan;
}

Report run_plan(const Opener& open, const FuzzPlan& plan) {
  return plan.cases ? run_fuzz(open, plan) : run_check(open, plan);
}

// No command can reach a kernel in this process, so the shrunk case stands in for a replay line.
Report run_here(const std::shared_ptr<Implementation>& implementation, FuzzPlan plan) {
  plan.jobs = 1;
  Report report = run_plan([&](int, int) { return implementation; }, plan);
  for (CaseReport& c : report.cases) c.replay.clear();
  return report;
}

}  // namespace

Report verify(const std::string& op, const std::string& implementation, const VerifySettings& settings) {
  FuzzPlan plan = plan_for(op, settings);
  if (!is_built_in(*plan.operators.front())) {  // no worker knows it
    return run_here(run_in_process(load_kernel(implementation.empty() ? "cpu" : implementation)), plan);
  }
  std::vector<std::string>& flags = plan.triage.replay_flags;
  if (!implementation.empty()) flags.insert(flags.begin(), {"--impl", implementation});
  return run_plan(opener_of(implementation, {.operators = {find_operator(op).name}}), plan);
}

Report verify(const std::string& op, const FlaPlugin& plugin, const VerifySettings& settings) {
  return run_here(run_in_process(plugin_kernel(&plugin, "a linked plugin")), plan_for(op, settings));
}

Report verify(const std::string& op, const HostKernel& kernel, const VerifySettings& settings) {
  return run_here(std::make_shared<HostImplementation>(find_operator(op), kernel), plan_for(op, settings));
}

}  // namespace fla_verify
