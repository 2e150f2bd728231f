#pragma once

#include <utility>

#include "verify/execute/implementation.h"
#include "verify/formats/conventions/translate.h"

namespace fla_verify {

// A kernel that keeps a convention, as an implementation of the operators' own form. Give it expressible
// calls.
class Translated : public Implementation {
 public:
  Translated(Implementation& kernel, Convention convention)
      : kernel_(kernel), convention_(std::move(convention)) {}

  const ImplementationInfo& info() override { return kernel_.info(); }
  Timing time_last_run() override { return kernel_.time_last_run(); }
  void restart() override { kernel_.restart(); }

  Run run(const Call& call, const RunSettings& settings) override {
    if (convention_.standard()) return kernel_.run(call, settings);
    if (const std::string reason = obstacle(call, convention_); !reason.empty()) {
      return {.outcome = Run::Outcome::unsupported,
              .variant = settings.variant,
              .message = reason,
              .declared = true};
    }
    Run run = kernel_.run(spell_call(call, convention_), settings);
    run.results = read_results(call, run.results, convention_);
    if (!run.furthest.empty()) run.furthest = read_results(call, run.furthest, convention_);
    return run;
  }

 private:
  Implementation& kernel_;
  Convention convention_;
};

}  // namespace fla_verify
