// Gate gradients, whose terms nearly cancel under fast gates: see reference/noise/gates.h.
#include <gtest/gtest.h>

#include "verify/judge/tolerance/testing/trial.h"

namespace fla_verify::tolerance {
namespace {

TEST(GateGradients, OfTheCpuKernelsAreAsExactAsTheOthers) {
  for (const char* op :
       {"gated_delta_rule", "kda", "simple_gla", "gla", "gated_oja_rule", "path_attn", "scaled_dot_kkt"}) {
    for (const char* gate : {"plain", "fast", "edge", "steep"}) {
      const std::string line = std::string(op) + " T=200 H=2 K=32 gate=" + gate;
      const TensorVerdict dg = Trial(line).verdict(line.starts_with("gated_oja") ? "dgv" : "dg");
      EXPECT_EQ(dg.status, Status::pass) << line;
      EXPECT_LT(dg.relative_error, 0.008) << line;
    }
  }
}

TEST(GateGradients, OfTheCpuKernelsReachTheParametersOfARawGate) {
  const Trial trial("kda T=256 H=4 K=32 V=32 with=A_log,dt_bias gate=steep");
  for (const char* name : {"dg", "dA_log", "ddt_bias"})
    EXPECT_LT(trial.verdict(name).relative_error, 0.008) << name;
}

// What a kernel gives that takes gla's dg as the suffix sums of q dq - k dk, from these dq and dk.
Tensor suffix_sums(const Call& call, const Tensor& dq, const Tensor& dk) {
  const std::vector<double> q = call.tensor("q").values(), k = call.tensor("k").values();
  const int64_t K = call.size("K");
  std::vector<double> dg(q.size() + K);
  for (int64_t i = std::ssize(q) - 1; i >= 0; --i)
    dg[i] = round_to(Precision::fp32, dg[i + K] + (q[i] * dq.get(i) - k[i] * dk.get(i)));
  dg.resize(q.size());
  return {DType::fp32, dq.shape(), dg};
}

TEST(GateGradients, MayCancelInFp32OverAWholeSequenceButNotIn16Bits) {
  for (const char* keys : {"gate=fast", "gate=edge", "gate=spiky", "gate=steep values=fading"}) {
    Trial trial(std::string("gla T=600 K=16 V=16 without=dfinal_state ") + keys);
    const Tensors exact = evaluate_oracle(trial.call);
    const Tensor dq = exact.at("dq").cast(DType::fp32), dk = exact.at("dk").cast(DType::fp32);
    trial.answer.results["dg"] = suffix_sums(trial.call, dq, dk);
    EXPECT_EQ(trial.verdict("dg").status, Status::pass) << keys;
    trial.answer.results["dg"] = suffix_sums(trial.call, dq, dk.cast(DType::bf16));
    EXPECT_EQ(trial.verdict("dg").status, Status::fail) << keys;
  }
}

TEST(GateGradients, AreJudgedSharplyUnderFastGates) {
  for (const char* op : {"gated_delta_rule", "kda", "simple_gla", "gla", "path_attn"})
    EXPECT_LT(Trial(std::string(op) + " T=200 K=32 V=32 gate=fast").verdict("dg").blind_share, 0.2) << op;
}

}  // namespace
}  // namespace fla_verify::tolerance
