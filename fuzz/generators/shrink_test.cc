#include "verify/check/triage/shrink.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "verify/cases/edits.h"
#include "verify/check/triage/needs.h"

namespace fla_verify {
namespace {

const Case kMessy = Case::parse(
    "path_attn lengths=3,700,0,90 T=800 H=3 HQ=6 K=48 V=100 dtype=fp16 gate=steep beta=wide layout=padded "
    "without=g scale=0.3 seed=77");

std::string needs_of(const Case& c, const std::function<bool(const Case&)>& fails) {
  return find_needs(c, [&](const Case& other) { return fails(other) ? Probed::fails : Probed::passes; })
      .text();
}

TEST(Shrink, KeepsOnlyWhatTheFaultNeeds) {
  const auto fails = [](const Case& c) {
    return c.size("K") != c.size("V") && longest_length(c) > 512 && c.size("H") > 1;
  };
  const Case shrunk = shrink(kMessy, fails);
  EXPECT_EQ(shrunk.line(), "path_attn T=513 H=2 K=1 V=2");
  EXPECT_EQ(needs_of(shrunk, fails),
            "K ≠ V, T > 512 and H > 1; dtype, gate, beta, keys and layout do not matter");
}

TEST(Shrink, KeepsAnEmptySequenceAndAnAbsentTensor) {
  const auto fails = [](const Case& c) { return std::ranges::count(c.lengths(), 0) > 0 && !c.present("g"); };
  const Case shrunk = shrink(kMessy, fails);
  EXPECT_EQ(shrunk.line(), "path_attn lengths=0 H=1 K=1 V=1 without=g");
  EXPECT_TRUE(needs_of(shrunk, fails).starts_with("no g, an empty sequence and packed sequences;"));
}

TEST(Shrink, FindsAThresholdThatIsNoTileEdge) {
  EXPECT_EQ(longest_length(shrink(kMessy, [](const Case& c) { return longest_length(c) >= 301; })), 301);
}

TEST(Shrink, TriesFewSizesForAKernelThatCompilesPerShape) {
  std::set<std::pair<int64_t, int64_t>> sizes;
  shrink(kMessy, [&](const Case& c) { return sizes.emplace(c.size("K"), c.size("V")), true; }, true);
  EXPECT_EQ(sizes, (std::set<std::pair<int64_t, int64_t>>{{48, 100}, {48, 64}}));
}

TEST(Needs, FindsAThresholdWellBelowTheShrunkCase) {
  const auto fails = [](const Case& c) { return c.size("T") > 64 && c.size("K") > 32; };
  EXPECT_TRUE(needs_of(Case::parse("gla T=68 K=40 V=1"), fails).starts_with("T > 64 and K > 32;"));
}

TEST(Needs, DoesNotTakeAnErrorThatFadesForARaggedLength) {
  const auto fails = [](const Case& c) { return c.size("T") > 64 && c.size("T") < 90; };
  EXPECT_TRUE(needs_of(Case::parse("gla T=65 K=1 V=1"), fails).starts_with("T > 64;"));
}

TEST(Needs, SaysWhenADefaultMatters) {
  const auto fails = [](const Case& c) { return c.text("dtype") == "bf16" && c.size("T") % 64 != 0; };
  EXPECT_TRUE(needs_of(Case::parse("based T=1 K=1 V=1"), fails)
                  .starts_with("a length that is no multiple of 64 and dtype=bf16 (not fp16);"));
}

}  // namespace
}  // namespace fla_verify
