#include <fmt/format.h>

#include <algorithm>

#include "verify/findings/summary.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {

Facts batch_invariance_facts(const Report& report) {
  std::vector<std::string> kernels, held;
  std::map<std::string, std::vector<const CaseReport*>> tried;
  for (const CaseReport& c : report.cases) {
    if (!contains(c.checks, kBatchInvariance)) continue;
    add_new(kernels, kernel_name(c));
    tried[kernel_name(c)].push_back(&c);
  }

  Facts facts;
  int64_t cases_held = 0;
  for (const std::string& kernel : kernels) {
    const auto broken =
        filtered(tried[kernel], [](const CaseReport* c) { return !c->batch_dependent.empty(); });
    if (broken.empty()) {
      held.push_back(kernel);
      cases_held += std::ssize(tried[kernel]);
      continue;
    }
    facts.emplace_back(
        "batch", fmt::format("{} is not batch invariant in {} of {}: the bits of {} change in '{}'", kernel,
                             with_commas(std::ssize(broken)), counted(std::ssize(tried[kernel]), "case"),
                             join_words(broken.front()->batch_dependent), broken.front()->name));
  }
  if (held.empty()) return facts;
  facts.emplace_back("batch",
                     fmt::format("invariance held for {}, in {}",
                                 held.size() > 3 ? counted(std::ssize(held), "kernel") : join_words(held),
                                 counted(cases_held, "case")));
  return facts;
}

}  // namespace fla_verify
