#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "reference/core/domain.h"
#include "verify/cases/case.h"
#include "verify/cases/keys.h"
#include "verify/cases/random.h"
#include "verify/testing/any_operator.h"

namespace fla_verify {
namespace {

RandomKey fold(RandomKey hash, const Call& call) {
  for (const auto& [name, tensor] : call.tensors()) {
    hash = hash.at(name);
    for (const std::byte byte : tensor.bytes()) hash = hash.at(static_cast<uint64_t>(byte));
  }
  return hash;
}

// Small cases that between them use every regime of an operator.
std::vector<Case> one_case_for_each_regime(const Operator& op) {
  std::vector<Case> cases;
  for (const CaseKey& key : case_keys(op)) {
    if (key.kind != CaseKey::Kind::regime) continue;
    for (const std::string& regime : key.choices) {
      cases.push_back(
          testing::case_for(op, "lengths=70,0,3 T=75 H=2 dtype=fp32 seed=5", 33).set(key.name, regime));
    }
  }
  return cases;
}

// Users store case lines. If this fails, give the changed generator a new regime name instead.
TEST(BuildCall, StoredLinesKeepTheirTensors) {
  const std::pair<const char*, uint64_t> released[] = {
      {"kda T=70 K=9 V=3 gate=plain keys=random beta=plain values=normal state=normal cotangent=normal",
       0x24a54d75329a181c},
      {"kda T=70 K=9 V=3 gate=none keys=parallel beta=wide values=tiny state=small cotangent=sparse",
       0x117742d226cfdd5b},
      {"kda T=70 K=9 V=3 gate=weak keys=repeated beta=small values=large state=large cotangent=fading",
       0xd9b224fd08b6c285},
      {"kda T=70 K=9 V=3 gate=half_zero keys=runs beta=near_one values=heavy state=normal cotangent=ones",
       0x5d455361a276b859},
      {"kda T=70 K=9 V=3 gate=sigmoid keys=basis beta=one values=fading state=small cotangent=normal",
       0xcb1c17570c407f2d},
      {"kda T=70 K=9 V=3 gate=fast keys=random beta=near_two values=positive state=large cotangent=sparse",
       0xd44b5e4c6370e9a7},
      {"kda T=70 K=9 V=3 gate=edge keys=parallel beta=edges values=constant state=normal cotangent=fading",
       0xe2e175c4452b7dc7},
      {"kda T=70 K=9 V=3 gate=steep keys=repeated beta=plain values=integers state=small cotangent=ones",
       0x6a80551726a2f10c},
      {"kda T=70 K=9 V=3 gate=mixed keys=runs beta=wide values=normal state=large cotangent=normal",
       0xd39e4b83faaf1bd3},
      {"kda T=70 K=9 V=3 gate=spiky keys=basis beta=small values=tiny state=normal cotangent=sparse",
       0x12aa04676d39c53b},
      {"kda T=70 K=9 V=3 gate=qwen keys=random beta=near_one values=large state=small cotangent=fading",
       0x8e8da7d14020925b},
      {"kda T=70 K=9 V=3 gate=mamba keys=parallel beta=one values=heavy state=large cotangent=ones",
       0x596fa0561fa2a17},
      {"kda T=70 K=9 V=3 gate=huge keys=repeated beta=near_two values=fading state=normal cotangent=normal",
       0x84488fe26ce6a7a1},
      {"gated_oja_rule T=65 H=2 HV=4 K=64 V=48 dtype=bf16 gate=steep seed=7", 0x123e70edb33e343d},
      {"based lengths=1,0,70 HQ=3 H=1 use_norm=false keys=runs values=heavy", 0x5d9b49d0179a93c7},
      {"path_attn T=70 H=2 K=64 V=32 seed=3", 0xafc90e252ee01c95},
      {"path_fwd_stage lengths=70,3 T=80 dtype=fp32 K=8 V=8", 0xbb12f3fb5336a9ae},
      {"solve_tril T=70 dtype=fp32 unread=noise", 0x6790d36114993b9c},
      {"scaled_dot_kkt T=20 dtype=fp16", 0xbbf3d70dbc7bb474},
      {"gated_delta_rule B=4 T=2 with=A_log,dt_bias,state_indices pool=padded beta_is_logit=true "
       "use_k_l2norm=true",
       0x59ea71d4e738fc07},
  };
  for (const auto& [line, hash] : released) {
    EXPECT_EQ(fold(RandomKey(0), build_call(Case::parse(line))).bits(), hash) << line;
  }
}

TEST(BuildCall, EveryRegimeLiesInTheDomain) {
  for (const Operator* op : operators()) {
    for (const Case& c : one_case_for_each_regime(*op)) {
      const std::optional<InputError> error = domain_error(build_call(c));
      EXPECT_FALSE(error) << c.line() << ": " << error->what();
    }
  }
}

TEST(BuildCall, AShorterCaseKeepsTheLongerOnesValues) {
  const Call large = build_call(Case::parse("kda lengths=9,5 H=2 K=8 V=8"));
  const Call small = build_call(Case::parse("kda T=4 H=1 K=8 V=8"));
  for (const std::string name : {"q", "k", "v", "g", "beta", "do"}) {
    EXPECT_TRUE(large.tensor(name).slice(1, 0, 4).slice(2, 0, 1).identical(small.tensor(name))) << name;
  }
}

TEST(BuildCall, WrittenKeysAreUnitButNoLonger) {
  const std::vector<double> k = build_call(Case::parse("delta_rule T=200 K=16")).tensor("k").values();
  for (auto row = k.begin(); row != k.end(); row += 16) {
    const double squared = std::inner_product(row, row + 16, row, 0.0);
    EXPECT_LE(squared, 1);
    EXPECT_GT(squared, 0.98);
  }
}

TEST(Random, NormalsHaveUnitVariance) {
  constexpr int kCount = 100000;
  double sum = 0, squares = 0;
  for (int i = 0; i < kCount; ++i) {
    const double x = RandomKey(1).at(i).normal();
    sum += x;
    squares += x * x;
  }
  EXPECT_NEAR(sum / kCount, 0, 0.01);
  EXPECT_NEAR(squares / kCount, 1, 0.02);
}

TEST(Random, PortableFunctionsFollowLibm) {
  for (int i = -120; i <= 120; ++i) {
    const double x = i / 10.0;
    EXPECT_NEAR(portable::exp(x) / std::exp(x), 1, 1e-7);
    EXPECT_NEAR(portable::log(std::exp(x)), x, 1e-7);
    EXPECT_NEAR(portable::softplus(x), std::log1p(std::exp(x)), 1e-7);
  }
}

}  // namespace
}  // namespace fla_verify
