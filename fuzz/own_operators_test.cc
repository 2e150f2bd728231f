// Operators that are added at run time, and of which nothing under verify/ knows.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "fuzz/gtest.h"
#include "reference/core/tape.h"
#include "reference/tensor/error.h"
#include "verify/cases/case.h"
#include "verify/execute/kernel.h"
#include "verify/explain/diagnose/compare.h"
#include "verify/explain/diagnose/cut.h"
#include "verify/explain/diagnose/diagnosis.h"
#include "verify/gradcheck/gradcheck.h"
#include "verify/report/formats.h"

namespace fla_verify {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;

// The smoother has no heads, a weight w, two states and an option that is a word. For each token and channel:
//
//   level <- level / 2 + x + w last,   last <- x,   y = level or sigmoid(level)
Matrices<double> smoother_on_tape(const Head<double>& head, Tape& tape) {
  return differentiate(head, tape, [&](const Vars& in) -> Vars {
    const Var x = in.at("x"), zero = tape.constant(Matrix<double>::Zero(1, x.columns));
    Var level = in.contains("level") ? in.at("level") : zero,
        last = in.contains("last") ? in.at("last") : zero;
    std::vector<Var> levels;
    for (Index t = 0; t < head.length; ++t) {
      tape.begin_chunk({t, 1});
      levels.push_back(level = 0.5 * level + round(rows_of(x, t, 1)) + round(in.at("w") * last));
      last = rows_of(x, t, 1);
    }
    const Var y = round(join_rows(levels));
    return {{"y", head.call.word("activation") == "sigmoid" ? sigmoid(y) : y},
            {"new_level", level},
            {"new_last", last}};
  });
}

Operator smoother_spec() {
  static constexpr HeadFunctions kFunctions = {[](const Head<double>& head) {
                                                 return smoother_on_tape(
                                                     head, *Tape::make({}, head.call.backward(), false));
                                               },
                                               nullptr, smoother_on_tape};
  const auto state = [](const char* name, const char* type) {
    return InputSpec{name, {"N", "D"}, Role::state, type, Presence::usual, 0};
  };
  return {.name = "smoother",
          .sizes = {{"D", "channels", 8, 160}},
          .inputs = {{"x", {"B", "T", "D"}, Role::value},
                     {"w", {"D"}, Role::plain, "fp32"},
                     state("level", "fp32"),
                     state("last", "dtype"),
                     offsets_input()},
          .outputs =
              {{.name = "y", .axes = {"B", "T", "D"}, .type = "x"},
               {.name = "new_level", .axes = {"N", "D"}, .type = "fp32", .causal = false, .resumes = "level"},
               {.name = "new_last", .axes = {"N", "D"}, .type = "x", .causal = false, .resumes = "last"}},
          .options = {{.name = "activation",
                       .kind = OptionKind::word,
                       .default_text = "linear",
                       .samples = {"sigmoid"}}},
          .head = &kFunctions};
}

const Operator& smoother() {
  static const Operator& op = register_operator(smoother_spec());
  return op;
}

enum class Fault { none, weight_gradient_not_summed, second_state_lost_after_a_chunk, activation_ignored };

// A kernel in float, which shares nothing with the operator.
HostKernel smoother_kernel(Fault fault) {
  return [fault](const Call& call) {
    Tensors out;
    for (const Field& field : call.results()) out[field.name] = Tensor(DType::fp32, field.shape);
    const auto get = [&](const char* name, int64_t i) {
      return call.holds(name) ? static_cast<float>(call.tensor(name).get(i)) : 0;
    };
    const auto put = [&](const char* name, int64_t i, float value) {
      if (out.contains(name)) out[name].set(i, value);
    };
    const bool squash = call.word("activation") == "sigmoid" && fault != Fault::activation_ignored;
    const int64_t D = call.size("D");
    const std::vector<double> x = call.tensor("x").values();
    const std::vector<double> dy =
        call.holds("dy") ? call.tensor("dy").values() : std::vector<double>(x.size());
    std::vector<double> y(x.size()), dx(x.size());
    for (int64_t c = 0; c < D; ++c) {
      const float w = get("w", c);
      float dw = 0;
      for (const Sequence& s : call.sequences()) {
        const int64_t first = (s.batch * call.size("T") + s.begin) * D + c, end = first + s.length() * D,
                      n = s.state * D + c;
        float level = get("level", n), last = get("last", n);
        std::vector<float> slopes;
        for (int64_t i = first; i < end; i += D) {
          level = level / 2 + static_cast<float>(x[i]) + w * last;
          last = static_cast<float>(x[i]);
          y[i] = squash ? 1 / (1 + std::exp(-level)) : level;
          slopes.push_back(squash ? static_cast<float>(y[i]) / (1 + std::exp(level)) : 1);
        }
        put("new_level", n, level);
        put("new_last", n, fault == Fault::second_state_lost_after_a_chunk && s.length() > 64 ? 0 : last);

        if (fault == Fault::weight_gradient_not_summed) dw = 0;
        float d_level = get("dnew_level", n), d_last = get("dnew_last", n);
        for (int64_t i = end - D; i >= first; i -= D, slopes.pop_back()) {
          d_level += static_cast<float>(dy[i]) * slopes.back();
          dx[i] = d_level + d_last;
          dw += d_level * (i == first ? get("last", n) : static_cast<float>(x[i - D]));
          d_last = w * d_level;
          d_level /= 2;
        }
        put("dlevel", n, d_level);
        put("dlast", n, d_last);
      }
      put("dw", c, dw);
    }
    out["y"].write(0, y);
    if (call.backward()) out["dx"].write(0, dx);
    return out;
  };
}

CaseReport first_failure(const Report& report) {
  const auto found = std::ranges::find(report.cases, Status::fail, &CaseReport::status);
  return found == report.cases.end() ? CaseReport() : *found;
}

std::vector<std::string> wrong_results(const CaseReport& report) {
  std::vector<std::string> names;
  for (const TensorVerdict& tensor : report.tensors) {
    if (tensor.status == Status::fail) names.push_back(tensor.name);
  }
  return names;
}

TEST(Smoother, AnHonestKernelPassesTheSuiteAndTheLaws) {
  const Report report = verify(smoother().name, smoother_kernel(Fault::none));
  EXPECT_TRUE(passed(report));
  EXPECT_THAT(report.scope.at("smoother"),
              AllOf(HasSubstr("D from 7 to 160"), HasSubstr("packed"), Not(HasSubstr("head"))));
  EXPECT_THAT(report.cases.front().checks, AllOf(Contains("split_and_resume"), Contains("causality")));
  EXPECT_THAT(report.cases, Contains(::testing::Field(&CaseReport::name, HasSubstr("activation=sigmoid"))));
  EXPECT_EQ(to_json(parse_report(to_json(report))), to_json(report));
}

TEST(Smoother, HonestKernelsPassFuzzing) {
  EXPECT_TRUE(passed(verify(smoother().name, smoother_kernel(Fault::none), {.cases = 60})));
  EXPECT_TRUE(passed(verify(smoother().name, "cpu", {.cases = 60, .seed = 1})));
}

TEST(Smoother, AFaultInTheWeightsGradientIsCaughtAndShrunk) {
  const Report report =
      verify(smoother().name, smoother_kernel(Fault::weight_gradient_not_summed), {.cases = 8});
  const CaseReport failure = first_failure(report);
  ASSERT_THAT(wrong_results(failure), ::testing::ElementsAre("dw"));
  EXPECT_THAT(failure.where, Not(HasSubstr("head")));
  const Case shrunk = Case::parse(failure.shrunk);
  EXPECT_EQ(std::tuple(shrunk.size("N"), shrunk.size("D")), std::tuple(2, 1)) << failure.shrunk;
  EXPECT_EQ(to_json(parse_report(to_json(report))), to_json(report));
}

TEST(Smoother, AFaultInTheSecondStateIsCaughtAndShrunk) {
  const CaseReport failure = first_failure(
      verify(smoother().name, smoother_kernel(Fault::second_state_lost_after_a_chunk), {.cases = 8}));
  EXPECT_THAT(wrong_results(failure), ::testing::ElementsAre("new_last"));
  EXPECT_EQ(failure.shrunk, "smoother T=65 D=1");
}

TEST(Smoother, AnIgnoredWordIsNamed) {
  const CaseReport failure = first_failure(verify(smoother().name, smoother_kernel(Fault::activation_ignored),
                                                  {.keys = "activation=Sigmoid", .cases = 1}));
  EXPECT_THAT(failure.cause, HasSubstr("activation=linear"));
}

TEST(Smoother, ItsCaseLinesHaveOnlyItsOwnKeys) {
  EXPECT_EQ(Case::parse(smoother().name + " activation=linear").line(), "smoother T=128 D=8");
  for (const char* line : {"smoother H=2", "smoother activation=relu", "smoother layout=head_first"})
    EXPECT_THROW(Case::parse(line), InputError) << line;
  EXPECT_THROW(verify("smoother", "cpu", {.keys = "H=2"}), InputError);
}

TEST(Smoother, ItsCaseFilesReadBackAndAreDiagnosed) {
  const Call call = build_call(Case::parse(smoother().name + " lengths=3,0,150 activation=sigmoid"));
  const std::filesystem::path path = std::filesystem::path(::testing::TempDir()) / "smoother.safetensors";
  write_case_file(path, {call, smoother_kernel(Fault::none)(call)});
  CaseFile file = read_case_file(path);
  std::filesystem::remove(path);
  EXPECT_TRUE(is_written_alike(file, {call}));
  EXPECT_EQ(compare_results(file, "whole").status, Status::pass);
  EXPECT_EQ(compare_results(cut_tokens(cut_sequence(file, 2), 64, 128), "part").status, Status::pass);

  file.results.at("y").set((3 + 70) * 8, 5);
  const Diagnosis diagnosis = diagnose(file, "spoilt");
  EXPECT_EQ(diagnosis.culprit, Culprit::kernel);
  EXPECT_THAT(diagnosis.report.where, AllOf(HasSubstr("sequence 2"), HasSubstr("token 70")));
  EXPECT_FALSE(profile(file, diagnosis.at, true).plots.empty());
  EXPECT_EQ(cut_down(file, diagnosis).value().call.size("T"), 64);
}

TEST(Smoother, ItsGradientsAreCheckedByDifferences) {
  const std::vector<Case> cases = gradient_cases(smoother());
  const GradientReport report = gradcheck(*run_in_process(load_kernel("cpu")), smoother(), cases);
  for (const CaseReport& c : report.cases) EXPECT_EQ(c.status, Status::pass) << c.name;
  EXPECT_EQ(report.table.rows.size(), 4U * 4U);
  for (const std::vector<std::string>& row : report.table.rows) EXPECT_NE(row.at(3), "-") << row.at(2);
}

// y = x w, on whole calls, as a function from another framework computes an operator. Its noise is that of
// its inputs alone.
class Product : public Evaluator {
 public:
  Tensors exact(const Call& call) const override { return run(call, {}); }
  int runs_at_once() const override { return 3; }

  std::vector<Tensors> rounded(const Call& call, std::span<const Rounding> runs,
                               double* /*peak*/) const override {
    std::vector<Tensors> answers;
    for (const Rounding& rounding : runs) answers.push_back(run(call, rounding));
    return answers;
  }

 private:
  static Tensors run(const Call& call, const Rounding& rounding) {
    const int64_t D = call.size("D"), P = call.size("P"), rows = call.tensor("x").size() / D;
    const auto load = [&](const char* name, uint64_t site) {
      std::vector<double> values =
          call.holds(name) ? call.tensor(name).values() : std::vector<double>(rows * P);
      apply_rounding<double>(rounding, {site}, values, values.data());
      return values;
    };
    Tensors results;
    for (const Field& field : call.results()) results[field.name] = Tensor(DType::fp64, field.shape);
    const std::unique_ptr<Tape> tape = Tape::make({}, true, false);
    const Var x = tape->variable(Matrix<double>::Map(load("x", 0).data(), rows, D));
    const Var w = tape->variable(Matrix<double>::Map(load("w", 1).data(), D, P)), y = matmul(x, w);
    const auto store = [&](const char* name, const Matrix<double>& m) {
      results[name].write(0, {m.data(), m.data() + m.size()});
    };
    store("y", tape->value(y));
    if (!call.backward()) return results;
    tape->add_cotangent(y, Matrix<double>::Map(load("dy", 2).data(), rows, P));
    tape->backward();
    store("dx", tape->gradient(x));
    store("dw", tape->gradient(w));
    return results;
  }
};

// The parameter has the axes before x's last, a letter each. M is a size.
class Products : public ::testing::TestWithParam<std::string> {
 protected:
  static std::string name() {
    Operator op{.name = "product_" + GetParam(),
                .sizes = {{"D", "", 8, 40}, {"P", "", 8, 40}},
                .evaluator = std::make_shared<Product>()};
    if (std::ranges::count(operators(), op.name, &Operator::name) > 0) return op.name;
    std::vector<std::string> x, y;
    for (const char letter : GetParam()) x.emplace_back(1, letter), y.emplace_back(1, letter);
    x.emplace_back("D");
    y.emplace_back("P");
    if (GetParam() == "M") op.sizes.push_back({"M", "", 8, 40});
    op.inputs = {{"x", x}, {"w", {"D", "P"}}};
    op.outputs = {{.name = "y", .axes = y, .type = "x", .linear_in = {"x"}}};
    return register_operator(op).name;
  }
};

TEST_P(Products, PassWhenHonest) {
  EXPECT_TRUE(passed(verify(name(), "cpu")));
  EXPECT_TRUE(passed(verify(name(), "oracle", {.cases = 40})));
}

TEST_P(Products, FailInTheWrongRowOfTheWeightsGradient) {
  const HostKernel kernel = [](const Call& call) {
    Tensors results = evaluate_oracle(call);
    if (call.backward() && call.size("D") > 4)
      results["dw"].write(4 * call.size("P"), std::vector<double>(call.size("P")));
    return results;
  };
  const CaseReport failure = first_failure(verify(name(), kernel, {.cases = 4}));
  EXPECT_THAT(failure.where, AllOf(HasSubstr("dw: "), HasSubstr("row 4")));
  ASSERT_NE(failure.shrunk, "");
  EXPECT_EQ(Case::parse(failure.shrunk).size("D"), 5);
}

INSTANTIATE_TEST_SUITE_P(Axes, Products, ::testing::Values("BTH", "T", "B", "M"),
                         [](const auto& info) { return info.param; });

// Grouped heads that all share a weight, a gate in the main type, and two states that may live in a pool:
//
//   a <- exp(g) a + w k,   b <- b / 2 + a,   y = q b
Matrices<double> cascade_on_tape(const Head<double>& head, Tape& tape) {
  return differentiate(head, tape, [&](const Vars& in) -> Vars {
    Var a = in.at("a"), b = in.at("b");
    std::vector<Var> rows;
    for (Index t = 0; t < head.length; ++t) {
      tape.begin_chunk({t, 1});
      a = exp(rows_of(in.at("g"), t, 1)) * a + round(in.at("w") * rows_of(in.at("k"), t, 1));
      b = 0.5 * b + a;
      rows.push_back(rows_of(in.at("q"), t, 1) * round(b));
    }
    return {{"y", join_rows(rows)}, {"new_a", a}, {"new_b", b}};
  });
}

const Operator& cascade() {
  static constexpr HeadFunctions kFunctions = {[](const Head<double>& head) {
                                                 return cascade_on_tape(
                                                     head, *Tape::make({}, head.call.backward(), false));
                                               },
                                               nullptr, cascade_on_tape};
  const std::vector<std::string> wide = {"B", "T", "HV", "D"}, state = {"N", "HV", "D"};
  static const Operator& op = register_operator(
      {.name = "cascade",
       .wide_heads = "HV",
       .sizes = {{"D", "channels", 4, 8}},
       .inputs = {{"q", wide, Role::query},
                  {"k", {"B", "T", "H", "D"}, Role::key},
                  {"g", {"B", "T", "HV"}, Role::gate},
                  {"w", {"D"}},
                  {"a", state, Role::state, "fp32"},
                  {"b", state, Role::state, "fp32"},
                  offsets_input(),
                  {"state_indices", {"N"}, Role::slots, "index_dtype", Presence::rare}},
       .outputs = {{.name = "y", .axes = wide, .type = "q"},
                   {.name = "new_a", .axes = state, .type = "fp32", .causal = false, .resumes = "a"},
                   {.name = "new_b", .axes = state, .type = "fp32", .causal = false, .resumes = "b"}},
       .forward_only_when = "state_indices",
       .head = &kFunctions});
  return op;
}

TEST(Cascade, PassesWhenHonest) { EXPECT_TRUE(passed(verify(cascade().name, "cpu", {.cases = 45}))); }

TEST(Cascade, AWrongHeadIsFoundThoughTheHeadsShareAWeight) {
  const HostKernel kernel = [](const Call& call) {
    Tensors results = evaluate_oracle(call);
    if (call.size("HV") > 2) results["y"].write(2 * call.size("D"), std::vector<double>(call.size("D"), 100));
    return results;
  };
  const CaseReport failure =
      first_failure(verify(cascade().name, kernel, {.keys = "H=2 HV=4 T=3", .cases = 2}));
  EXPECT_THAT(failure.where, HasSubstr("head 2"));

  const Call call = build_call(Case::parse("cascade lengths=1,5,1 H=2 HV=4 with=state_indices pool=padded"));
  const CaseFile file{call, kernel(call)};
  const Diagnosis diagnosis = diagnose(file, "spoilt");
  EXPECT_EQ(std::pair(diagnosis.culprit, diagnosis.at.head), std::pair(Culprit::kernel, int64_t{2}));
  EXPECT_FALSE(profile(file, diagnosis.at, true).plots.empty());
  EXPECT_TRUE(cut_down(file, diagnosis));
}

TEST(Registering, RefusesABadSpecAndSaysWhy) {
  const auto refuses = [](const char* reason, void (*spoil)(Operator&)) {
    Operator op = smoother_spec();
    op.name = "spoilt";
    spoil(op);
    EXPECT_THAT([&] { register_operator(op); }, ::testing::ThrowsMessage<InputError>(HasSubstr(reason)));
  };
  refuses("with the operator gated_delta_rule", [](Operator& op) { op.aliases = {"gdn"}; });
  refuses("x has the axes [B, D, T]", [](Operator& op) { op.inputs[0].axes = {"B", "D", "T"}; });
  refuses("a size is named Hidden", [](Operator& op) { op.sizes.push_back({"Hidden", "", 1, 1}); });
  refuses("no required input has the axis W", [](Operator& op) { op.sizes.push_back({"W", "", 1, 1}); });
  refuses("dx has two meanings", [](Operator& op) { op.inputs[1].name = "dx"; });
  refuses("y has the type ''", [](Operator& op) { op.outputs[0].type.clear(); });
  refuses("cannot resume 'w'", [](Operator& op) { op.outputs[1].resumes = "w"; });
  refuses(".causal = false", [](Operator& op) { op.outputs[1].causal = true; });
  refuses("refers to 'bias'", [](Operator& op) { op.options[0].needs = {"bias"}; });
  refuses("no maths", [](Operator& op) { op.head = nullptr; });
  EXPECT_THROW(find_operator("spoilt"), InputError);
}

TEST(Evaluating, RefusesAResultThatIsNotTheSpecs) {
  struct Forgetful : Product {
    Tensors exact(const Call& /*call*/) const override { return {}; }
  };
  Operator op = smoother();
  op.evaluator = std::make_shared<Forgetful>();
  const Call call(op, build_call(Case(smoother())).tensors());
  EXPECT_THAT([&] { evaluate_oracle(call); }, ::testing::ThrowsMessage<InputError>(HasSubstr("gave no y")));
}

}  // namespace
}  // namespace fla_verify
