#include "fuzz/generators/serving.h"

#include <rapidcheck.h>

#include "reference/core/serving.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/serving.h"

namespace fla_verify {
namespace {

namespace gen = rc::gen;

// A state for each token costs as much as a whole sequence does otherwise, and so does rounding after each.
constexpr int64_t kMostDrafts = 8, kMostRoundedTokens = 70;
constexpr int64_t kMostFarSlices = 64;  // a GPU must map a page for each

bool chance(int percent) { return *gen::inRange(0, 100) < percent; }

void add_feature(Case& c, const std::string& name) {
  const OptionSpec* option = c.op().find_option(name);
  if (option == nullptr) {
    c.set_present(name, true);
  } else {
    c.set(name, chance(50) ? option->samples.front() : *gen::elementOf(option->samples));
  }
}

void vary_pool(Case& c) {
  for (const CaseKey& key : case_keys(c.op())) {
    if (key.name == "pool" || key.name == "index_dtype" || (key.serving && key.kind == CaseKey::Kind::choice))
      c.set(key.name, *gen::elementOf(key.choices));
  }
  if (chance(30)) c.set("layout", chance(75) ? "paged" : "paged_far");
}

Case affordable(Case c) {
  for (const char* name : {kAcceptedTokens, kTokenStateIndices, kParentTokens, kOutputTokenStates}) {
    if (c.holds(name))
      c = with_each_length(c, [](int64_t n) { return n == 0 ? 0 : 1 + (n - 1) % kMostDrafts; });
  }
  if (c.holds(kRoundEachToken)) c = capped_lengths(c, kMostRoundedTokens);
  const bool far = c.layout() == Layout::far || c.layout() == Layout::paged_far;
  return far && c.size("N") > kMostFarSlices ? c.set("layout", "") : c;
}

}  // namespace

rc::Gen<Case> serving_cases_of(const Case& start, const std::vector<std::string>& features) {
  return gen::resize(rc::kNominalSize, gen::exec([=] {
                       Case c = start;
                       const InputSpec* slots = c.op().find_input(Role::slots);
                       if (slots != nullptr && chance(70)) c.set_present(slots->name, true);
                       for (int count = *gen::inRange(1, 4); count > 0; --count)
                         add_feature(c, *gen::elementOf(features));
                       c = with_needs(c);
                       if (slots != nullptr && c.present(slots->name)) vary_pool(c);
                       return affordable(with_serving_only(c, serving_features(c)));
                     }));
}

}  // namespace fla_verify
