#include "verify/explain/diagnose/diagnosis.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"
#include "verify/explain/diagnose/compare.h"
#include "verify/explain/diagnose/cut.h"
#include "verify/explain/diagnose/traces.h"
#include "verify/testing/any_operator.h"
#include "verify/testing/paths.h"

namespace fla_verify::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

CaseFile inputs_of(const std::string& line, bool gradients = false) {
  return {build_call(Case::parse(line), gradients)};
}

CaseFile answered(CaseFile file) {
  for (const auto& [name, exact] : evaluate_oracle(file.call))
    file.results[name] = exact.cast(file.call.find_field(name)->dtype);
  return file;
}

// Sets each element of one head's tokens [begin, end) to change(its value, its channel). B is 1.
void edit(Tensor tensor, int64_t head, int64_t begin, int64_t end,
          const std::function<double(double, int64_t)>& change) {
  const int64_t width = tensor.rank() == 4 ? tensor.shape()[3] : 1;
  for (int64_t t = begin; t < end; ++t) {
    for (int64_t c = 0; c < width; ++c) {
      const int64_t index = (t * tensor.shape()[2] + head) * width + c;
      tensor.set(index, change(tensor.get(index), c));
    }
  }
}

TEST(Cut, ASequenceOfAServingCallIsAPlainCallWithTheSameAnswer) {
  for (const char* keys : {"with=state_indices,has_initial_state,final_state_indices state_dtype=bf16",
                           "with=state_indices,num_accepted_tokens disable_state_update=true"}) {
    const CaseFile file = answered(inputs_of(std::string("gdn lengths=3,1,4 K=8 V=8 ") + keys));
    for (const int64_t sequence : {0, 1, 2}) {
      const CaseFile part = cut_sequence(file, sequence);
      EXPECT_FALSE(part.call.serving());
      EXPECT_EQ(compare_results(part, "part").status, Status::pass) << keys << " " << sequence;
    }
  }
}

// Checks the diagnosis, and that the call can be cut to one head group and at most `tokens`.
Diagnosis expect_diagnosis(const CaseFile& file, Culprit culprit, int64_t tokens) {
  Diagnosis diagnosis = diagnose(file, "dump");
  EXPECT_EQ(name_of(diagnosis.culprit), name_of(culprit)) << diagnosis.report.message;
  EXPECT_NE(diagnosis.report.status, Status::pass);
  const std::optional<CaseFile> part = cut_down(file, diagnosis);
  EXPECT_TRUE(part && part->call.size("H") == 1 && part->call.size("T") <= tokens);
  return diagnosis;
}

TEST(Diagnosis, BlamesTheKernelForEveryRecordedFault) {
  for (const auto& [name, tokens] : {std::pair("based-chunk-fp16-large", 128),
                                     {"oja-chunk-steep-40", 64},
                                     {"oja-recurrent-gva-default-beta", 50},
                                     {"path-k64-v32-t600", 600}}) {
    SCOPED_TRACE(name);
    expect_diagnosis(
        read_case_file(source_dir() / "golden/recorded/fail" / (std::string(name) + ".safetensors")),
        Culprit::kernel, tokens);
  }
}

TEST(Diagnosis, FindsTheEarliestBadInputInAnyTensor) {
  const CaseFile file = inputs_of("gated_delta_rule lengths=20,280 H=2 HV=4 K=8 V=8");
  edit(file.call.tensor("q"), 0, 250, 260, [](double, int64_t) { return NAN; });
  edit(file.call.tensor("g"), 3, 220, 221, [](double, int64_t) { return 0.5; });
  const Diagnosis diagnosis = expect_diagnosis(file, Culprit::inputs, 64);
  EXPECT_EQ(diagnosis.report.where, "g: sequence 1, head 3, token 200");
  EXPECT_THAT(diagnosis.report.message, HasSubstr("1 in g and 80 in q"));
  EXPECT_THAT(diagnosis.report.cause, HasSubstr("g must be <= 0"));

  edit(file.call.tensor("k"), 1, 2, 3, [](double, int64_t) { return NAN; });
  EXPECT_EQ(diagnose(file, "").report.where, "k: sequence 0, head 1, token 2");
}

TEST(Diagnosis, BlamesABadUpstreamGradientOnlyAfterASoundForward) {
  CaseFile file = answered(inputs_of("gla T=100 H=2 HV=2 K=8 V=8", true));
  edit(file.call.tensor("do"), 1, 70, 71, [](double, int64_t) { return HUGE_VAL; });
  EXPECT_EQ(expect_diagnosis(file, Culprit::inputs, 64).report.where, "do: sequence 0, head 1, token 70");
  edit(file.results.at("o"), 1, 70, 71, [](double, int64_t) { return NAN; });
  expect_diagnosis(file, Culprit::kernel, 64);
}

TEST(Diagnosis, FindsWhereLongKeysMakeTheRecurrenceDiverge) {
  for (const auto& [op, key] : {std::pair("gated_delta_rule", "k"), {"gated_oja_rule", "v"}}) {
    const CaseFile file = inputs_of(std::string(op) + " T=400 H=2 HV=2 K=8 V=8");
    edit(file.call.tensor(key), 1, 200, 400, [](double x, int64_t) { return 8 * x; });
    edit(file.call.tensor("beta"), 1, 200, 400, [](double, int64_t) { return 0.9; });
    const Diagnosis diagnosis = expect_diagnosis(answered(file), Culprit::recurrence, 128);
    EXPECT_EQ(diagnosis.report.where, std::string(key) + ": sequence 0, head 1, token 200");
    EXPECT_EQ(diagnose(file, "").culprit, Culprit::recurrence);
  }
}

TEST(Diagnosis, NamesTheGatesThatAChunkedKernelCannotSum) {
  const auto cause_with = [](double gate, int64_t end) {
    const CaseFile inputs = inputs_of("gated_delta_rule T=150 H=2 HV=2 K=8 V=8");
    edit(inputs.call.tensor("g"), 1, 100, end, [=](double, int64_t) { return gate; });
    const CaseFile file = answered(inputs);
    edit(file.results.at("o"), 1, 64, 150, [](double, int64_t) { return NAN; });
    return diagnose(file, "").report.cause;
  };
  EXPECT_THAT(cause_with(-HUGE_VAL, 101), StartsWith("the gate g is -inf at sequence 0, head 1, token 100."));
  EXPECT_THAT(cause_with(-1e30, 101), StartsWith("the gate g is -1e+30 at sequence 0, head 1, token 100."));
  EXPECT_THAT(cause_with(-9, 120), StartsWith("that chunk's steepest gates sum to"));
}

TEST(Diagnosis, AnOutputThatStaysSmallIsNoDivergence) {
  const auto without = [](const std::vector<std::string>& flags) {
    std::string line = "gated_delta_rule T=150 H=2 HV=2 K=32 V=8 gate=weak";
    for (const std::string& flag : flags) line += " " + flag + "=true";
    const CaseFile inputs = inputs_of(line);
    for (const std::string name : {"q", "k"}) {
      for (const int64_t head : {0, 1}) {
        if (inputs.call.holds("use_" + name + "_l2norm"))
          edit(inputs.call.tensor(name), head, 0, 150, [](double x, int64_t) { return 8 * x; });
      }
    }
    CaseFile file = answered(inputs);
    for (const std::string& flag : flags) file.call = file.call.with_option(flag, "false");
    return file;
  };
  for (const auto& flags : std::vector<std::vector<std::string>>{
           {}, {"use_k_l2norm"}, {"use_q_l2norm", "use_k_l2norm"}, {"use_k_l2norm", "beta_is_logit"}}) {
    const CaseFile file = without(flags);
    edit(file.results.at("o"), 0, 0, 150, [](double, int64_t) { return NAN; });
    EXPECT_EQ(flags_shown_by_output(file), flags);
  }

  CaseFile file = without({"use_q_l2norm", "use_k_l2norm"});
  const Diagnosis diagnosis = diagnose(file, "");
  EXPECT_EQ(diagnosis.culprit, Culprit::kernel);
  EXPECT_THAT(diagnosis.report.cause, StartsWith("the kernel normalised q and k"));
  file.results["o"] = file.call.tensor("v");
  EXPECT_THAT(diagnose(file, "").report.cause, HasSubstr("did not compute the call"));
}

TEST(Diagnosis, OneLongKeyIsNoDivergence) {
  const CaseFile file = inputs_of("gated_delta_rule T=100 H=1 HV=1 K=8 V=8");
  edit(file.call.tensor("k"), 0, 50, 51, [](double x, int64_t) { return 30 * x; });
  EXPECT_EQ(diagnose(file, "").culprit, Culprit::undetermined);
}

TEST(Diagnosis, BlamesThePrecisionWhenHonestRoundingRuinsAHead) {
  const CaseFile file = inputs_of("delta_rule T=256 H=2 HV=2 K=32 V=8");
  const Tensor keys = file.call.tensor("k").clone();
  edit(file.call.tensor("k"), 1, 0, 256, [&](double, int64_t c) { return 0.998 * keys.get(c); });
  edit(file.call.tensor("beta"), 1, 0, 256, [](double, int64_t) { return 1.98; });
  const Diagnosis diagnosis = expect_diagnosis(file, Culprit::precision, 256);
  EXPECT_EQ(diagnosis.at.head, 1);
  EXPECT_THAT(profile(file, diagnosis.at, true).remedy, HasSubstr("arithmetic the error of o is"));
}

TEST(Diagnosis, BlamesThePrecisionWhenAStableResultOverflowsFp16) {
  const CaseFile file = inputs_of("simple_gla T=200 H=1 HV=1 K=8 V=8 dtype=fp16");
  for (const char* name : {"q", "k", "v"})
    edit(file.call.tensor(name), 0, 130, 200, [](double, int64_t) { return 100; });
  EXPECT_EQ(expect_diagnosis(answered(file), Culprit::precision, 64).report.where,
            "o: sequence 0, head 0, token 130");
}

TEST(Diagnosis, SaysWhatIsMissingWhenNothingIsWrong) {
  for (const Operator* op : operators()) {
    const CaseFile file = inputs_of(op->name + " T=20");
    const Diagnosis diagnosis = diagnose(file, "");
    EXPECT_EQ(diagnosis.culprit, Culprit::undetermined) << op->name << diagnosis.report.message;
    EXPECT_EQ(diagnosis.report.status, Status::skipped);
    EXPECT_THAT(diagnosis.report.needs, HasSubstr("what the kernel returned: " + op->outputs.front().name));
    EXPECT_EQ(profile(file, diagnosis.at, true).tables.size(), 2);
    EXPECT_FALSE(cut_down(file, diagnosis));
  }
}

TEST(Compare, NamesThePrecisionThatADumpWouldPassIn) {
  CaseFile file = inputs_of("gated_delta_rule T=70 H=1 HV=1 K=16 V=16 dtype=fp32");
  file.results = evaluate_chunked(file.call, {Rounding::Kind::nearest, Precision::tf32});
  EXPECT_THAT(compare_results(file, "").cause, HasSubstr("--precision tf32"));
  edit(file.results.at("o"), 0, 30, 31, [](double x, int64_t) { return 2 * x; });
  EXPECT_EQ(compare_results(file, "").cause, "");
}

// Else a cut could fail for no fault of the kernel's.
TEST(Cut, ExactResultsStayExactInEveryPart) {
  for (const Operator* op : operators()) {
    const std::string sequences = op->find_input(Role::offsets) != nullptr ? " lengths=5,150" : " B=2 T=150";
    const CaseFile file =
        answered(inputs_of(testing::case_for(*op, sequences + " H=2 dtype=fp32", 32).line(), true));
    const CaseFile part = cut_tokens(cut_sequence(cut_group(file, file.call.wide_heads() - 1), 1), 64, 128);
    EXPECT_EQ(part.call.size("T"), carried_state(*op) != nullptr ? 64 : 128);
    EXPECT_EQ(part.results.contains("d" + op->inputs.front().name), carried_state(*op) != nullptr);
    EXPECT_EQ(compare_results(part, "").status, Status::pass) << op->name;
  }
}

// With no writes, a state shrinks by exactly the gates that the oracle applied.
TEST(Traces, RawGatesAreActivatedAsTheOracleDoes) {
  for (const std::string bound : {"", " lower_bound=-0.25"}) {
    const Call call =
        inputs_of("gated_delta_rule T=2 H=1 HV=2 K=4 V=4 dtype=fp32 with=A_log,dt_bias" + bound).call;
    edit(call.tensor("beta"), 1, 0, 2, [](double, int64_t) { return 0; });
    const Trace states = state_norms(call, 1, 1);
    EXPECT_NEAR(log_decays(call, 1)[1], std::log(states[1] / states[0]), 1e-9);
  }
}

}  // namespace
}  // namespace fla_verify::testing
