#include "verify/judge/tolerance/envelope.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>

#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"
#include "verify/cases/case.h"
#include "verify/judge/tolerance/testing/trial.h"
#include "verify/testing/any_operator.h"

namespace fla_verify {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using tolerance::Trial;

TEST(Envelope, PassesHonestRoundingInEveryType) {
  for (const Operator* op : operators()) {
    for (const char* dtype : {"bf16", "fp16", "fp32", "fp64"}) {
      const std::string line = testing::case_for(*op, "lengths=70,0,3 H=2", 32).set("dtype", dtype).line();
      EXPECT_EQ(Trial(line).status(), Status::pass) << line;
    }
  }
}

TEST(Envelope, LocatesOneWrongRow) {
  Trial trial("gated_delta_rule lengths=10,0,90 H=2 HV=4 K=16 V=8");
  trial.scale("o", 0, ((10 + 65) * 4 + 3) * 8, 8);
  const TensorVerdict o = trial.verdict("o");
  ASSERT_EQ(o.status, Status::fail);
  EXPECT_EQ(o.test, "row");
  EXPECT_EQ(std::tuple(o.first->sequence, o.first->head, o.first->token), std::tuple(2, 3, 65));
  EXPECT_EQ(o.last->token, 65);
  EXPECT_THAT(o.failing_heads, ElementsAre(3));
  EXPECT_EQ(std::pair(o.failing_rows, o.rows), std::pair(int64_t{1}, int64_t{400}));
  EXPECT_EQ(std::ranges::max_element(o.map.cells) - o.map.cells.begin(), 3 * 100 + 75);
  EXPECT_EQ(trial.verdict("dv").status, Status::pass);
}

TEST(Envelope, LocatesARowOfAState) {
  Trial trial("gated_delta_rule B=2 T=20 H=2 K=16 V=8");
  trial.scale("final_state", -1, ((1 * 2 + 0) * 16 + 5) * 8, 8);
  const TensorVerdict state = trial.verdict("final_state");
  ASSERT_EQ(state.status, Status::fail);
  EXPECT_EQ(std::tuple(state.first->sequence, state.first->head, state.first->row, state.first->token),
            std::tuple(1, 0, 5, -1));
}

TEST(Envelope, SeesASmallScaleErrorThatNoRowShows) {
  Trial trial("gated_delta_rule T=200 K=32 V=32");
  trial.scale("o", 1.015);
  const TensorVerdict o = trial.verdict("o");
  EXPECT_EQ(o.status, Status::fail);
  EXPECT_EQ(o.failing_rows, 0);
  EXPECT_EQ(o.test, "slope");
}

TEST(Envelope, SeesAScaleErrorOfThreeInAThousandInFp16) {
  for (const Operator* op : operators()) {
    if (op->outputs.front().name != "o") continue;
    Trial trial(op->name + " T=200 dtype=fp16");
    trial.forward_only().scale("o", 1.003);
    EXPECT_EQ(trial.verdict("o").status, Status::fail) << op->name;
  }
}

TEST(Envelope, AllowsForArithmeticBetweenTheRoundedOperands) {
  for (const char* line :
       {"delta_rule T=7 HV=2 K=1 V=2 dtype=fp64 use_k_l2norm=true seed=91960",
        "gla T=7 K=16 V=48 dtype=fp64 use_k_l2norm=true gate=none state=large seed=56934"}) {
    EXPECT_EQ(Trial(line).status(), Status::pass) << line;
  }
}

TEST(Envelope, AllowsForGateGradientsAtTheEdgeOfUnderflow) {
  const Trial trial(
      "gated_delta_rule lengths=2,9,129 HV=2 K=16 V=3 dtype=fp16 beta_dtype=fp32 use_q_l2norm=true "
      "with=A_log without=beta,do keys=runs values=fading state=small seed=29126",
      Rounding::Kind::nearest, 128);
  EXPECT_EQ(trial.status(), Status::pass);
}

// A state that has absorbed a large write no longer holds what decayed before it, although the write then
// cancels exactly against the cotangent.
TEST(Envelope, AllowsForRoundingWhereIntegersCancelInFp32) {
  Trial trial(
      "gla lengths=2,3,1 K=17 V=2 dtype=fp32 scale=0.3 gate=spiky values=integers cotangent=ones seed=8349");
  Tensor& dq = trial.answer.results.at("dq");
  const std::vector<double> exact = dq.values();
  ASSERT_TRUE(std::ranges::any_of(exact, [](double x) { return x != 0 && std::abs(x) < 1e-8; }));
  for (int64_t i = 0; i < dq.size(); ++i) dq.set(i, std::abs(exact[i]) < 1e-8 ? 0 : exact[i]);
  EXPECT_EQ(trial.status(), Status::pass);
}

// At token 177 both q.k and do.v are exactly 0. The value is what a token-by-token fp32 kernel gives.
TEST(Envelope, AllowsForRoundingWhereTwoFactorsCancel) {
  Trial trial(
      "gated_delta_rule lengths=200,3,16 K=3 V=8 use_q_l2norm=true use_k_l2norm=true beta_is_logit=true "
      "allow_neg_eigval=true without=initial_state gate=steep values=integers seed=34587",
      Rounding::Kind::none);
  trial.answer.precision = Precision::fp32;
  Tensor& dbeta = trial.answer.results.at("dbeta");
  ASSERT_NEAR(dbeta.get(177), 8.2e-9, 1e-10);
  dbeta.set(177, 2.643e-8);
  EXPECT_EQ(trial.status(), Status::pass);
}

// The same in a sequence of one token, which has no neighbours: both factors are nearly 0.
TEST(Envelope, AllowsForATokensOwnWriteReadBackInFp32) {
  Trial trial(
      "gated_delta_rule lengths=1,1,1 H=2 K=128 V=95 use_q_l2norm=true use_k_l2norm=true "
      "output_final_state=false gate=mamba seed=8788",
      Rounding::Kind::none);
  trial.answer.precision = Precision::fp32;
  Tensor& dbeta = trial.answer.results.at("dbeta");
  ASSERT_NEAR(dbeta.get(5), 3.368e-6, 1e-9);
  dbeta.set(5, 3.338e-6);
  EXPECT_EQ(trial.status(), Status::pass);
  dbeta.set(5, 5e-6);
  EXPECT_EQ(trial.status(), Status::fail);
}

TEST(Envelope, AllowsForOneTermAddedManyTimesInFp32) {
  for (int seed = 0; seed < 20; ++seed) {
    const std::string line =
        "simple_gla T=250 K=1 V=2 dtype=fp32 without=g,do,dfinal_state values=constant state=large";
    Trial trial(line + " seed=" + std::to_string(seed));
    const Call& call = trial.call;
    for (int64_t i = 0; i < 2; ++i) {
      auto state = static_cast<float>(call.tensor("initial_state").get(i));
      for (int t = 0; t < 250; ++t)
        state += static_cast<float>(call.tensor("k").get(t) * call.tensor("v").get(2 * t + i));
      trial.answer.results.at("final_state").set(i, state);
    }
    EXPECT_EQ(trial.status(), Status::pass) << seed;
  }
}

// simple_gla's final state, from a kernel that rounds the decayed values, and not the keys, to fp16.
Tensor state_from_decayed_values(const Call& call) {
  const int64_t T = call.size("T"), HV = call.size("HV"), K = call.size("K"), V = call.size("V");
  const std::vector<double> k = call.tensor("k").values(), v = call.tensor("v").values(),
                            g = call.tensor("g").values();
  std::vector<double> state = call.tensor("initial_state").values();
  for (int64_t h = 0; h < HV; ++h) {
    const std::span S(&state[h * K * V], K * V);
    for (int64_t begin = 0; begin < T; begin += 64) {
      std::vector<double> added(K * V);
      double to_end = 1;
      for (int64_t t = std::min(begin + 64, T) - 1; t >= begin; to_end *= std::exp(g[t-- * HV + h])) {
        const double* key = &k[(t * HV + h) / call.group_size() * K];
        for (int64_t j = 0; j < V; ++j) {
          const double value = round_to(Precision::fp16, v[(t * HV + h) * V + j] * to_end);
          for (int64_t i = 0; i < K; ++i) added[i * V + j] += key[i] * value;
        }
      }
      for (int64_t i = 0; i < K * V; ++i) S[i] = S[i] * to_end + added[i];
    }
  }
  return {DType::fp32, {1, HV, K, V}, state};
}

TEST(Envelope, AllowsForAHeadsDecayOnTinyValuesInFp16) {
  Trial trial(
      "simple_gla T=127 H=2 HV=16 K=64 V=49 dtype=fp16 gate_dtype=dtype scale=0.05 gate=steep values=fading "
      "without=do,dfinal_state seed=7502");
  trial.answer.results["final_state"] = state_from_decayed_values(trial.call);
  EXPECT_EQ(trial.status(), Status::pass);
  trial.scale("final_state", 1.01);
  EXPECT_EQ(trial.status(), Status::fail);
}

// In one token of gla, the initial state's gradient is scale (q exp g) do^T.
TEST(Envelope, AllowsForALargeScaleAfterUnderflowInFp16) {
  Trial trial("gla T=1 K=64 V=16 dtype=fp16 scale=64 without=dfinal_state gate=steep");
  const std::vector<double> q = trial.call.tensor("q").values(), g = trial.call.tensor("g").values(),
                            d_o = trial.call.tensor("do").values();
  Tensor& gradient = trial.answer.results.at("dinitial_state");
  for (int64_t i = 0; i < gradient.size(); ++i)
    gradient.set(i, 64 * round_to(Precision::fp16, q[i / 16] * std::exp(g[i / 16])) * d_o[i % 16]);
  EXPECT_EQ(trial.status(), Status::pass);
  trial.scale("dinitial_state", 1.01);
  EXPECT_EQ(trial.status(), Status::fail);
}

TEST(Envelope, HoldsAKernelToThePrecisionItDeclares) {
  Trial rounded("gated_oja_rule T=40 K=16 V=16"),
      exact("gated_oja_rule T=40 K=16 V=16", Rounding::Kind::none);
  rounded.answer.precision = exact.answer.precision = Precision::fp32;
  EXPECT_EQ(exact.status(), Status::pass);
  EXPECT_EQ(rounded.verdict("o").status, Status::fail);
  EXPECT_EQ(rounded.verdict("final_state").status, Status::fail);
  exact.scale("o", 1.005);
  EXPECT_EQ(exact.verdict("o").status, Status::fail);
}

TEST(Envelope, NamesTheFinestPrecisionThatAPassMeets) {
  const char* line = "gated_delta_rule T=100 H=2 K=32 V=32";
  Trial trial(line);
  EXPECT_EQ(trial.verdict("o").precision_met, "bf16");
  for (const Precision precision : {Precision::tf32, Precision::fp32}) {
    trial.answer_with({.kind = Rounding::Kind::nearest, .precision = precision});
    for (const char* name : {"o", "final_state", "dg", "dinitial_state"})
      EXPECT_EQ(trial.verdict(name).precision_met, name_of(precision)) << name;
  }
  trial.scale("final_state", 1.0003, 32 * 32, 32 * 32);
  EXPECT_EQ(trial.verdict("final_state").precision_met, "tf32");
  trial.scale("final_state", 2);
  EXPECT_EQ(trial.verdict("final_state").precision_met, "");
}

TEST(Envelope, AllowsATf32KernelTheUnderflowOfItsFp16Inputs) {
  Trial trial("gla T=70 K=16 V=16 dtype=fp16 gate=steep values=fading");
  trial.answer.precision = Precision::tf32;
  EXPECT_EQ(trial.status(), Status::pass);
}

// At every second token, a large value meets a state's cotangent that has underflowed.
TEST(Envelope, AllowsForChunksOf2) {
  const Trial trial(
      "gla B=3 T=127 H=2 HV=6 K=8 V=48 dtype=fp16 gate_dtype=dtype use_q_l2norm=true "
      "without=initial_state,do gate=edge values=outliers seed=4230",
      Rounding::Kind::nearest, 2);
  EXPECT_EQ(trial.status(), Status::pass);
}

TEST(Envelope, AllowsForChunksOf256) {
  for (const char* line : {"delta_rule T=250 K=16 V=16 dtype=fp16 keys=basis state=large seed=4",
                           "simple_gla T=200 K=4 V=2 without=do gate=fast"}) {
    EXPECT_EQ(Trial(line, Rounding::Kind::nearest, 256).status(), Status::pass) << line;
  }
}

TEST(Envelope, FailsAValueThatIsNotFinite) {
  for (const double bad : {NAN, INFINITY}) {
    Trial trial("based T=20 V=8");
    trial.answer.results.at("dk").set(16 * 7, bad);
    const TensorVerdict dk = trial.verdict("dk");
    ASSERT_EQ(dk.status, Status::fail);
    EXPECT_EQ(dk.test, "finite");
    EXPECT_FALSE(dk.ratio);
    EXPECT_EQ(dk.first->token, 7);
  }
}

TEST(Envelope, GivesNoVerdictWhenTheExactResultDoesNotFit) {
  const TensorVerdict o =
      Trial("based T=200 V=8 dtype=fp16 values=large use_norm=false scale=4").verdict("o");
  EXPECT_EQ(o.status, Status::inconclusive);
  EXPECT_THAT(o.note, HasSubstr("too large for fp16"));
}

TEST(Envelope, ADrownedCaseIsNoPassAndNoExcuseForNaN) {
  Trial trial("delta_rule T=300 K=16 V=16 keys=repeated beta=one", Rounding::Kind::none);
  trial.call = trial.call.with({{"beta", Tensor(DType::fp32, {1, 300, 1}, std::vector<double>(300, 2))}});
  trial.answer.results = evaluate_oracle(trial.call);
  EXPECT_EQ(trial.status(), Status::inconclusive);
  EXPECT_THAT(trial.verdict("o").note, HasSubstr("drowns"));
  trial.answer.results.at("o").set(0, NAN);
  EXPECT_EQ(trial.status(), Status::fail);
}

TEST(Envelope, ABlindGradientWeakensAPassButKeepsIt) {
  const Trial steep("gated_delta_rule T=100 K=16 V=16 gate=steep");
  EXPECT_EQ(steep.status(), Status::pass);
  EXPECT_GT(steep.verdict("dg").blind_share, 0.5);
  EXPECT_LT(steep.verdict("o").blind_share, 0.1);
}

TEST(Envelope, AnInfiniteGateHidesNothingAfterIt) {
  Trial trial("gated_delta_rule T=100 K=16 V=16 gate=huge");
  EXPECT_EQ(trial.status(), Status::pass);
  trial.scale("o", 0, 99 * 16, 16);
  EXPECT_EQ(trial.status(), Status::fail);
}

TEST(Envelope, IgnoresOutputsPastTheLastOffsetButNotGradients) {
  for (const double junk : {1e-3, static_cast<double>(NAN)}) {
    Trial trial("based lengths=5,3 T=12 V=8");
    for (int64_t i = 8 * 8; i < 12 * 8; ++i) trial.answer.results.at("o").set(i, junk);
    EXPECT_EQ(trial.status(), Status::pass);
    trial.answer.results.at("dv").set(10 * 8 + 3, junk);
    const TensorVerdict dv = trial.verdict("dv");
    EXPECT_EQ(dv.status, Status::fail);
    EXPECT_THAT(dv.note, HasSubstr("token 10 lies past the last offset"));
  }
}

TEST(Envelope, IgnoresPaddingButGuardsIdleSlots) {
  Trial trial("gated_delta_rule B=4 T=1 K=8 V=8 with=state_indices pool=padded without=do,dfinal_state");
  const std::vector<Sequence>& sequences = trial.call.sequences();
  const auto padding = std::ranges::find_if(sequences, [](const Sequence& s) { return s.state < 0; });
  ASSERT_NE(padding, sequences.end());
  trial.answer.results.at("o").set(padding->batch * 8, NAN);
  EXPECT_EQ(trial.status(), Status::pass);

  int64_t idle = 0;
  while (std::ranges::count(sequences, idle, &Sequence::state) > 0) ++idle;
  trial.scale("final_state", 1 + 0x1p-22, idle * 64, 1);
  const TensorVerdict pool = trial.verdict("final_state");
  EXPECT_EQ(pool.status, Status::fail);
  EXPECT_EQ(pool.test, "exact");
  trial.scale("final_state", 0);
  EXPECT_THAT(trial.verdict("final_state").note, HasSubstr("slot " + std::to_string(idle)));
}

TEST(Envelope, JudgesAResultWithOnlyAHeadAxis) {
  Trial trial("gated_delta_rule B=2 T=20 H=3 K=8 V=8 dtype=fp32 with=A_log,dt_bias");
  EXPECT_EQ(trial.status(), Status::pass);
  trial.scale("dA_log", 100, 1, 1);
  EXPECT_THAT(trial.verdict("dA_log").failing_heads, ElementsAre(1));
}

TEST(Envelope, SkipsAMissingResultAndRefusesAWrongShape) {
  Trial trial("based T=4 V=8");
  trial.answer.results.erase("z");
  EXPECT_EQ(trial.verdict("z").status, Status::skipped);
  trial.answer.results["z"] = Tensor(DType::fp32, {4});
  EXPECT_THROW(trial.status(), InputError);
}

TEST(Envelope, OneCandidateDoesNotSwayAnother) {
  const Trial honest("kda T=70 H=2 K=16 V=16");
  Trial wrong("kda T=70 H=2 K=16 V=16");
  wrong.scale("o", 1.02);
  const std::vector<Candidate> both{wrong.answer, honest.answer};
  const auto together = judge(honest.call, both);
  EXPECT_EQ(together[0][0].ratio, wrong.verdict("o").ratio);
  EXPECT_EQ(together[1][0].ratio, honest.verdict("o").ratio);
}

// Threads take groups, or the runs of one group, according to how many there are.
TEST(Envelope, DoesNotDependOnTheThreadCount) {
  Trial trial("gated_oja_rule lengths=40,30 H=3 HV=6 K=8 V=8");
  trial.scale("dk", 1.05);
  std::vector<std::vector<float>> maps;
  for (const int threads : {8, 3, 1}) {
    omp_set_num_threads(threads);
    maps.push_back(trial.verdict("dk").map.cells);
  }
  EXPECT_THAT(maps, ::testing::Each(maps.front()));
}

}  // namespace
}  // namespace fla_verify
