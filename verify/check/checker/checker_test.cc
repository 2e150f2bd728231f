#include "verify/check/checker/checker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "reference/core/evaluate.h"
#include "verify/check/checker/prepared.h"
#include "verify/check/suite/suite.h"
#include "verify/testing/fake.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using testing::spoil_token;
using Outcome = Run::Outcome;

class Checker : public ::testing::Test {
 protected:
  CaseReport check(const std::string& keys, const CheckSettings& settings = {.causes = true}) {
    return check_case(fake, Case::parse("gated_delta_rule K=8 V=8 " + keys), settings).front();
  }

  // With one law, and no oracle unless that law calls for it.
  std::string broken_law(const std::string& keys, const std::string& law) {
    const CaseReport report = check(keys, {.oracle = false, .laws = {{law}}});
    return report.findings.empty() ? std::string(name_of(report.status)) : report.findings.front().check;
  }

  testing::FakeImplementation fake;
};

TEST_F(Checker, PassesACorrectKernelUnderEveryLaw) {
  const CaseReport report = check("lengths=20,5 H=1 HV=2 without=beta copies=3");
  EXPECT_EQ(report.status, Status::pass);
  std::vector<std::string> laws = law_names();
  std::erase(laws, "batched_equals_packed");  // which is for operators that take offsets with B > 1
  for (const std::string& law : laws) EXPECT_THAT(report.checks, Contains(law));
  EXPECT_THAT(report.checks, Contains("copies"));
}

TEST_F(Checker, BatchInvarianceIsReportedAndIsALawOnceDeclared) {
  bool declared = false;
  fake.tamper = [&](const Call& call, auto&, auto& run) {
    run.batch_invariant = declared;
    Tensor& state = run.results["final_state"];
    if (call.sequences().size() > 1) state.set(0, state.get(0) * (1 + 1e-6));
  };
  for (const char* keys : {"B=2 T=5", "lengths=5,3", "T=5 copies=2"}) {
    declared = false;
    EXPECT_EQ(check(keys).status, Status::pass);
    EXPECT_THAT(check(keys).batch_dependent, ::testing::ElementsAre("final_state")) << keys;
    declared = true;
    EXPECT_EQ(check(keys).findings.at(0).check, kBatchInvariance) << keys;
  }
  fake.tamper = [](auto&, auto&, auto& run) { run.batch_invariant = true; };
  EXPECT_EQ(check("lengths=5,3 with=A_log copies=2").status, Status::pass);
}

TEST_F(Checker, SaysWhereTheErrorStarts) {
  fake.tamper = [](auto&, auto&, auto& run) { spoil_token(run.results["dv"], 76); };
  EXPECT_THAT(check("lengths=10,80").where,
              AllOf(HasSubstr("dv: sequence 1, head 0, token 66, from place 2"), HasSubstr("it jumps")));
}

TEST_F(Checker, NamesACauseThatFits) {
  fake.misread = [](const Call& call) { return call.without("initial_state"); };
  EXPECT_EQ(check("T=20").cause, "it matches with initial_state ignored");
  fake.misread = [](const Call& call) { return call.with_option("use_k_l2norm", "false"); };
  EXPECT_EQ(check("T=3 use_k_l2norm=true").cause, "it matches with use_k_l2norm=false");
  fake.misread = [](const Call& call) {
    return call.with_option("use_q_l2norm", "false").with_option("use_k_l2norm", "false");
  };
  EXPECT_EQ(check("T=3 use_q_l2norm=true use_k_l2norm=true").cause,
            "it matches with use_qk_l2norm_in_kernel=false");
  fake.misread = [](const Call& call) { return call.without("dfinal_state"); };
  EXPECT_EQ(check("T=20").cause, "it matches with dfinal_state ignored");
}

TEST_F(Checker, DoesNotBlameTheWholeKernelForWhatItsOtherResultsRuleOut) {
  fake.tamper = [](auto&, auto&, auto& run) {
    if (run.results.contains("dbeta"))
      run.results["dbeta"] = Tensor(DType::bf16, run.results["dbeta"].shape());
  };
  EXPECT_EQ(check("T=20 without=dfinal_state").cause, "dbeta is all zeros");
  fake.tamper = [](const Call& call, auto&, auto& run) {
    if (call.find("dfinal_state") == nullptr) return;
    run.results["dv"] = evaluate_oracle(call.without("dfinal_state")).at("dv").cast(DType::bf16);
  };
  EXPECT_EQ(check("T=20").cause, "only dv matches with dfinal_state ignored");
}

TEST_F(Checker, NamesNoCauseWhereNoneFits) {
  fake.tamper = [](auto&, auto&, auto& run) { spoil_token(run.results["o"], 7); };
  const CaseReport report = check("T=20");
  EXPECT_EQ(report.status, Status::fail);
  EXPECT_EQ(report.cause, "");
}

TEST_F(Checker, AResultLeftOutFailsUnlessDeclared) {
  fake.tamper = [](auto&, auto&, auto& run) { run.results.erase("dbeta"); };
  EXPECT_EQ(check("T=4").findings.at(0).check, "missing");
  fake.tamper = [](auto&, auto&, auto& run) {
    run.results.erase("dbeta");
    run.omitted = {"dbeta"};
  };
  EXPECT_EQ(check("T=4").status, Status::pass);
}

TEST_F(Checker, JudgesTheForwardWhenTheBackwardIsDeclined) {
  fake.tamper = [](const Call& call, auto&, auto& run) {
    if (call.backward()) run = {.outcome = Outcome::unsupported, .message = "forward only"};
  };
  const CaseReport report = check("T=4");
  EXPECT_EQ(report.tensors.front().status, Status::pass);
  EXPECT_EQ(report.tensors.back().status, Status::skipped);
  EXPECT_EQ(report.tensors.back().note, "forward only");
}

TEST_F(Checker, NamesACauseWhenTheBackwardIsDeclined) {
  fake.misread = [](const Call& call) { return call.without("initial_state"); };
  fake.tamper = [](const Call& call, auto&, auto& run) {
    if (call.backward()) run = {.outcome = Outcome::unsupported, .message = "forward only"};
  };
  EXPECT_EQ(check("T=20").cause, "it matches with initial_state ignored");
}

TEST_F(Checker, TellsStrayMemoryFromARace) {
  fake.tamper = [](auto&, const RunSettings& settings, auto& run) {
    if (settings.fill == Fill::huge) spoil_token(run.results["final_state"], 0, 1e-4);
  };
  EXPECT_EQ(check("T=4").findings.at(0).check, "memory");
  fake.tamper = [&](auto&, auto&, auto& run) {
    spoil_token(run.results["final_state"], 0, 1e-5 * (fake.runs_since_restart % 7));
  };
  EXPECT_EQ(check("T=4").findings.at(0).check, "repeatability");
}

TEST_F(Checker, LetsADeclaredNondeterministicKernelVaryWithinRounding) {
  double amount = 1e-5;
  fake.tamper = [&](const Call&, const RunSettings& settings, auto& run) {
    run.deterministic = false;
    if (settings.fill == Fill::huge) spoil_token(run.results["final_state"], 0, amount);
  };
  EXPECT_EQ(check("T=4").status, Status::pass);
  amount = 10;
  EXPECT_EQ(check("T=4").status, Status::fail);
}

TEST_F(Checker, LawsFindFaultsWithoutTheOracle) {
  EXPECT_EQ(broken_law("T=30", "split_and_resume"), "pass");
  EXPECT_EQ(broken_law("T=30", "grouped_equals_repeated"), "inconclusive");

  fake.misread = [](const Call& call) {
    return call.find("initial_state") ? call.without("initial_state") : call;
  };
  EXPECT_EQ(broken_law("T=30 without=initial_state", "split_and_resume"), "split_and_resume");
  EXPECT_EQ(broken_law("T=30 without=initial_state", "prefill_then_decode"), "prefill_then_decode");

  fake.misread = nullptr;
  const auto wrong_when = [&](const std::function<bool(const Call&, const RunSettings&)>& trigger) {
    fake.tamper = [trigger](const Call& call, const RunSettings& settings, auto& run) {
      for (int64_t t = 0; t < 30 && trigger(call, settings); ++t) spoil_token(run.results["o"], t);
    };
  };
  wrong_when([](const Call& call, auto&) { return call.size("T") == 30; });
  EXPECT_EQ(broken_law("T=30", "causality"), "causality");
  EXPECT_EQ(broken_law("T=30", "linearity"), "linearity");
  wrong_when([](const Call& call, auto&) { return call.packed(); });
  EXPECT_EQ(broken_law("lengths=5,9", "packed_equals_separate"), "packed_equals_separate");
  wrong_when([](const Call& call, auto&) { return call.sequences().front().length() == 9; });
  EXPECT_EQ(broken_law("lengths=5,9", "previous_call"), "previous_call");
  wrong_when([](const Call& call, auto&) { return call.group_size() > 1; });
  EXPECT_EQ(broken_law("T=9 HV=2", "grouped_equals_repeated"), "grouped_equals_repeated");
  wrong_when([](const Call& call, auto&) { return call.find("beta") == nullptr; });
  EXPECT_EQ(broken_law("T=9 without=beta", "absent_equals_neutral"), "absent_equals_neutral");
  wrong_when([](auto&, const RunSettings& settings) { return settings.layout == Layout::far; });
  EXPECT_EQ(broken_law("T=9", "far_equals_near"), "far_equals_near");
}

TEST_F(Checker, ZerosDoNotPassOnLawsAlone) {
  fake.tamper = [](auto&, auto&, auto& run) {
    for (auto& [name, tensor] : run.results) tensor = Tensor(tensor.dtype(), tensor.shape());
  };
  EXPECT_EQ(check("T=9", {.oracle = false}).status, Status::fail);
}

TEST_F(Checker, FindsTheCopyThatALaunchLeftOut) {
  fake.tamper = [](auto&, auto&, auto& run) { spoil_token(run.results["o"], 39, std::nan("")); };
  EXPECT_EQ(check("T=1 copies=40").findings.at(0).check, "copies");
}

TEST(HeadStart, GivesItsCaseOnceAndNoOther) {
  const Case large = Case::parse("simple_gla B=128 T=1 H=4 K=256 V=256 without=initial_state");
  const CheckSettings settings{.gradients = false, .oracle = false};
  HeadStart start(large, settings);
  const std::unique_ptr<Prepared> prepared = start.take(large);
  ASSERT_NE(prepared, nullptr);
  EXPECT_TRUE(prepared->call().tensor("k").identical(build_call(large, false).tensor("k")));
  EXPECT_EQ(start.take(large), nullptr);
  EXPECT_EQ(HeadStart(large, settings).take(Case(large).set("seed", 1)), nullptr);
}

TEST(Suite, LeavesExtremeRegimesToThoseWhoAsk) {
  const auto huge = [](const Case& c) { return c.text("gate") == "huge"; };
  EXPECT_EQ(std::ranges::count_if(suite(find_operator("kda")), huge), 0);
  EXPECT_EQ(std::ranges::count_if(suite(find_operator("kda"), {.extreme = true}), huge), 1);
}

TEST(Suite, SetsTheOptionsOfOneArgumentTogether) {
  const auto both = [](const Case& c) {
    return c.holds("use_q_l2norm") && c.holds("use_k_l2norm") && c.is_default("scale");
  };
  for (const Operator* op : operators()) {
    if (op->find_option("use_q_l2norm") == nullptr) continue;
    EXPECT_EQ(std::ranges::count_if(suite(*op), both), 1) << op->name;
  }
}

TEST(Suite, HasEachSizeOfAnAxisThatListsThem) {
  const std::vector<Case> cases = suite(find_operator("solve_tril"));
  for (const int64_t size : {16, 32, 64})
    EXPECT_TRUE(std::ranges::any_of(cases, [&](const Case& c) { return c.size("C") == size; })) << size;
}

TEST(Suite, HasEachLengthAroundAWindowOnEachPath) {
  const Operator& op = find_operator("causal_conv1d");
  const std::vector<Case> cases = suite(op);
  for (const int64_t width : {2, 3, 4}) {
    for (int64_t length = 1; length <= width + 1; ++length) {
      for (const char* path : {"without=cu_seqlens,state_indices with=initial_state", "with=cu_seqlens",
                               "without=cu_seqlens,initial_state", "without=cu_seqlens with=state_indices"}) {
        const auto fits = [&, limits = Limits(op, {path})](const Case& c) {
          return c.size("W") == width && contains(c.lengths(), length) && limits.admit(c);
        };
        EXPECT_TRUE(std::ranges::any_of(cases, fits)) << "W=" << width << " T=" << length << " " << path;
      }
    }
  }
}

TEST(Suite, HasTheLengthsBesideEachListedChunkSize) {
  const std::vector<Case> cases = suite(find_operator("scaled_dot_kkt"));
  for (const int64_t size : {16, 32, 64}) {
    for (const int64_t length : {size - 1, size, size + 1}) {
      const auto fits = [&](const Case& c) { return c.size("C") == size && c.size("T") == length; };
      EXPECT_TRUE(std::ranges::any_of(cases, fits)) << size << " " << length;
    }
  }
}

TEST(Suite, KeepsTheNumbersThatExportedFilesHave) {
  const std::vector<Case> cases = suite(find_operator("gdn"));
  EXPECT_EQ(cases.at(6), Case::parse("gdn T=600 H=2 K=64 V=32 gate=weak"));
  EXPECT_EQ(cases.at(56),
            Case::parse("gdn T=70 HV=2 use_q_l2norm=true use_k_l2norm=true gate=weak values=fading"));
}

}  // namespace
}  // namespace fla_verify
