// A wrong kernel must never damage the verifier's own memory. The sanitizers' build sees it if one does.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "verify/cases/case.h"
#include "verify/execute/translated.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(Layouts, NoMutantDamagesTheWorkersHeap) {
  const std::string square =
      "gated_delta_rule T=4 H=4 K=6 V=6";  // it has the same shapes in both conventions
  const Call trained = build_call(Case::parse(square));
  const Call pooled = build_call(Case::parse(square + " with=state_indices"));
  int answered = 0;
  for (const std::string& kind : mutant_kinds()) {
    if (kind.starts_with("cuda-")) continue;
    const std::unique_ptr<Implementation> mutant = open_implementation("mutant:" + kind, {.threads = 1});

    // The search for a failure's cause calls a kernel in other conventions than its own.
    for (const char* convention : {"state=kv", "head_first=true,state=vk"}) {
      Translated kernel(*mutant, Convention::parse(convention));
      for (const LayoutInfo& layout : layouts()) {
        for (const Call* call : {&trained, &pooled}) {
          SCOPED_TRACE(kind + " " + convention + " " + layout.name);
          const auto run = kernel.run(*call, {.layout = layout.layout});
          answered += run.outcome == fla_verify::Run::Outcome::ok;
          EXPECT_THAT(run.printed, Not(HasSubstr("heap-")));
          const bool meets_fence =
              layout.layout == Layout::far && (kind == "index-overflow" || kind == "overwrite");
          EXPECT_TRUE(meets_fence || run.outcome != fla_verify::Run::Outcome::crash)
              << run.message << run.printed;
        }
      }
    }
  }
  EXPECT_GT(answered, 100);
}

}  // namespace
}  // namespace fla_verify
