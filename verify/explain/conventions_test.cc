#include <gmock/gmock.h>

#include <cmath>

#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"
#include "verify/check/checker/checker.h"
#include "verify/formats/conventions/descriptions.h"
#include "verify/formats/conventions/translate.h"
#include "verify/testing/any_operator.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;

// The gated delta rule's forward as a port would have it. It indexes raw elements by its own convention, and
// uses none of the translation under test.
class Port {
 public:
  Port(const Call& call, Convention convention) : call_(call), c_(std::move(convention)) {
    for (const auto& [name, tensor] : call.tensors()) in_[name] = tensor.values();
    const Shape &q = call.tensor("q").shape(), &v = call.tensor("v").shape();
    const int head_axis = c_.has("head_first=true") ? 1 : 2;
    T = q[3 - head_axis], H = q[head_axis], HV = v[head_axis], K = q[3], V = v[3];
  }

  Tensors run() {
    std::vector<double> o(in_["v"].size()), states = in_["initial_state"];
    for (int64_t n = 0; n < std::ssize(call_.sequences()); ++n) {
      const auto slot = call_.pooled() ? static_cast<int64_t>(in_["state_indices"][n]) : n;
      if (slot < (call_.pooled() && c_.has("padding=zero") ? 1 : 0)) continue;
      for (int64_t h = 0; h < HV; ++h) head(call_.sequences()[n], h, &states.at((slot * HV + h) * K * V), o);
    }
    return {{"o", Tensor(call_.tensor("v").dtype(), call_.tensor("v").shape(), o)},
            {"final_state", Tensor(call_.results()[1].dtype, call_.tensor("initial_state").shape(), states)}};
  }

 private:
  int64_t row(const Sequence& s, int64_t t, int64_t h, int64_t heads) const {
    return c_.has("head_first=true") ? (s.batch * heads + h) * T + t : (s.batch * T + t) * heads + h;
  }

  double decay(const Sequence& s, int64_t t, int64_t h) {
    double g = in_["g"].at(row(s, t, h, HV));
    if (c_.has("gate=linear")) return g;
    const bool continues =
        c_.has("gate_sum=chunk") ? (t - s.begin) % 64 > 0 : c_.has("gate_sum=sequence") && t > s.begin;
    if (continues) g -= in_["g"].at(row(s, t - 1, h, HV));
    return c_.has("gate_base=2") ? std::exp2(g) : std::exp(g);
  }

  std::vector<double> narrow_row(const std::string& name, const Sequence& s, int64_t t, int64_t h) {
    const double* first = &in_[name].at(row(s, t, c_.has("heads=tiled") ? h % H : h / (HV / H), H) * K);
    std::vector<double> x(first, first + K);
    if (!call_.holds("use_" + name + "_l2norm")) return x;
    double sum = 0;
    for (const double element : x) sum += element * element;
    const double epsilon = std::stod(c_.value("norm_eps"));
    double norm = std::sqrt(sum + epsilon * static_cast<double>(c_.has("norm=mean") ? K : 1));
    if (c_.has("norm=floor")) norm = std::max(std::sqrt(sum), epsilon);
    if (c_.has("norm=outside")) norm = std::sqrt(sum) + epsilon;
    for (double& element : x) element /= norm;
    return x;
  }

  void head(const Sequence& s, int64_t h, double* state, std::vector<double>& o) {
    const double scale =
        c_.has("scale=folded") ? 1 : (c_.has("scale=fixed") ? 1 / std::sqrt(K) : call_.number("scale"));
    const int64_t along_k = c_.has("state=vk") ? 1 : V, along_v = c_.has("state=vk") ? K : 1;
    for (int64_t t = s.begin; t < s.end; ++t) {
      const std::vector<double> q = narrow_row("q", s, t, h), k = narrow_row("k", s, t, h);
      const int64_t at = row(s, t, h, HV);
      const double a = decay(s, t, h), beta = in_["beta"].at(at), *v = &in_["v"].at(at * V);
      for (int64_t j = 0; j < V; ++j) {
        double* column = state + j * along_v;
        double u = v[j];
        for (int64_t i = 0; i < K; ++i) u -= (column[i * along_k] *= a) * k[i];
        for (int64_t i = 0; i < K; ++i)
          o[at * V + j] += scale * q[i] * (column[i * along_k] += beta * u * k[i]);
      }
    }
  }

  const Call& call_;
  Convention c_;
  std::map<std::string, std::vector<double>> in_;
  int64_t T, H, HV, K, V;
};

// The port's outputs, and the gradients that the oracle has in its convention.
class PortKernel : public Implementation {
 public:
  explicit PortKernel(std::string_view convention) : convention_(Convention::parse(convention)) {}

  const ImplementationInfo& info() override { return info_; }
  void restart() override {}

  Run run(const Call& call, const RunSettings& /*settings*/) override {
    Run run{.precision = call.default_precision()};
    const Shape& v = call.tensor("v").shape();
    if (call.tensor("initial_state").shape()[1] != v[convention_.has("head_first=true") ? 1 : 2]) {
      return {.outcome = Run::Outcome::error, .message = "the state has the wrong number of heads"};
    }
    run.results = Port(call, convention_).run();
    if (!call.backward()) return run;
    const Call own = read_spelled_call(call, convention_);
    for (const auto& [name, tensor] : spell_results(own, evaluate_oracle(own), convention_)) {
      run.results.try_emplace(name, tensor.cast(call.find_field(name)->dtype));
    }
    return run;
  }

 private:
  Convention convention_;
  ImplementationInfo info_{.name = "port", .variants = {{"gated_delta_rule", "port"}}};
};

CaseReport check(std::string_view kept, std::string_view declared, const std::string& keys, bool gradients) {
  PortKernel kernel(kept);
  const CheckSettings settings{
      .gradients = gradients, .causes = true, .convention = Convention::parse(declared)};
  return check_case(kernel, Case::parse("gdn " + keys), settings).front();
}

std::vector<std::string> every_setting_and_preset() {
  std::vector<std::string> all;
  for (const Convention& convention : Convention().neighbours()) all.push_back(convention.text());
  for (const ConventionPreset& preset : convention_presets()) all.push_back(preset.name);
  return all;
}

TEST(Conventions, ACorrectPortPassesInItsOwn) {
  for (const std::string& convention : every_setting_and_preset()) {
    for (const char* keys :
         {"lengths=70,0,3 T=80 H=2 HV=6 K=6 V=4 dtype=fp32 gate=weak",
          "T=70 B=2 K=6 V=4 use_q_l2norm=true use_k_l2norm=true values=fading gate=huge dtype=fp32",
          "lengths=1,2,1,1,1 K=6 V=4 with=state_indices pool=padded gate=steep"}) {
      const CaseReport report = check(convention, convention, keys, true);
      EXPECT_EQ(report.status, Status::pass)
          << convention << ": " << keys << ": " << report.where << report.message;
    }
  }
}

TEST(Conventions, AMismatchFailsAndNamesTheOneThatFits) {
  const std::string plain = "T=70 H=2 HV=4 K=8 V=4 dtype=fp32",
                    tiny = plain + " use_k_l2norm=true values=fading";
  const std::pair<std::string, std::string> mismatches[] = {
      {"state=vk", plain},
      {"head_first=true", plain},
      {"heads=tiled", plain},
      {"gate=linear", plain},
      {"gate_sum=chunk", plain},
      {"gate_sum=sequence", plain},
      {"gate_base=2", plain},
      {"scale=folded", plain},
      {"norm=mean", tiny},
      {"norm=floor", tiny},
      {"norm=outside", tiny},
      {"padding=zero", "T=1 B=40 K=8 V=4 with=state_indices"},
      {"state=vk,gate=linear", plain},
      {"state=vk,heads=tiled,scale=fixed", plain}};
  for (const auto& [kept, keys] : mismatches) {
    const CaseReport report = check(kept, "", keys, false);
    EXPECT_EQ(report.status, Status::fail) << kept;
    EXPECT_THAT(report.cause, ::testing::EndsWith("--convention " + kept));
  }
  EXPECT_THAT(check("", "vllm", plain, false).cause, ::testing::EndsWith("--convention vllm,state=kv"));
}

// In the one case, most of these look alike: its rows are all longer than their epsilons.
TEST(Conventions, AnotherNormIsNamedWithItsEpsilon) {
  for (const std::string kept :
       {"norm_eps=1e-12", "norm_eps=1e-5", "norm_eps=3e-7", "norm=floor", "norm=floor,norm_eps=1e-12",
        "norm=outside,norm_eps=1e-8", "norm=mean,norm_eps=1e-5"}) {
    for (const std::string keys : {"use_k_l2norm=true dtype=fp32", "use_q_l2norm=true use_k_l2norm=true"}) {
      const std::string line = "T=6 H=1 HV=1 K=8 V=4 values=tiny " + keys;
      const CaseReport report = check(kept, "", line, false);
      EXPECT_THAT(report.cause, ::testing::EndsWith("--convention " + kept)) << line;
      EXPECT_THAT(report.cause, HasSubstr("an epsilon of " + Convention::parse(kept).value("norm_eps")));
      EXPECT_EQ(check(kept, kept, line, true).status, Status::pass) << kept;
    }
  }
  EXPECT_THAT(check("", "norm_eps=1e-12", "T=6 K=8 V=4 values=tiny use_k_l2norm=true", false).cause,
              ::testing::EndsWith("--convention fla"));
}

TEST(Conventions, AnAbsentLinearGateStandsForOne) {
  EXPECT_EQ(
      kernel_description(find_operator("kda"), Convention::parse("gate=linear")).find_input("g")->neutral, 1);
  EXPECT_EQ(
      kernel_description(find_operator("kda"), Convention::parse("gate_base=2")).find_input("g")->neutral, 0);
}

TEST(Conventions, AKernelThatWritesItsPaddingSlotFails) {
  const CaseReport report =
      check("", "padding=zero", "T=1 B=3 K=8 V=4 with=state_indices pool=padded", false);
  EXPECT_EQ(report.status, Status::fail);
  EXPECT_THAT(report.tensors.back().note, HasSubstr("slot 0"));
}

TEST(Conventions, AFixedScaleSkipsOtherScales) {
  EXPECT_EQ(check("ggml", "ggml", "T=3 K=8 V=8 scale=0.7", false).status, Status::skipped);
}

// A central difference of the port's own forward, along one direction in all of an input's elements.
TEST(Conventions, GradientsFollowTheChainRule) {
  const Call plain =
      build_call(Case::parse("gdn lengths=67,2 H=2 HV=4 K=3 V=2 dtype=fp64 gate_dtype=dtype "
                             "use_q_l2norm=true use_k_l2norm=true values=tiny"));
  for (const std::string& text : every_setting_and_preset()) {
    const Convention convention = Convention::parse(text);
    const Call call = expressible(plain, convention), spelled = spell_call(call, convention);
    const Tensors exact = evaluate_oracle(call), results = spell_results(call, exact, convention);
    for (const std::string name : {"q", "k", "g"}) {
      const double step = name == "g" ? 1e-6 : 1e-9;
      const auto loss = [&](double sign) {
        Tensor moved = spelled.tensor(name).clone();
        for (int64_t i = 0; i < moved.size(); ++i) moved.set(i, moved.get(i) + sign * step * std::sin(i));
        double sum = 0;
        for (const auto& [output, tensor] : Port(spelled.with({{name, moved}}), convention).run()) {
          for (int64_t i = 0; i < tensor.size(); ++i)
            sum += tensor.get(i) * spelled.tensor("d" + output).get(i);
        }
        return sum;
      };
      const Tensor& gradient = results.at("d" + name);
      double slope = 0;
      for (int64_t i = 0; i < gradient.size(); ++i) slope += gradient.get(i) * std::sin(i);
      EXPECT_NEAR((loss(1) - loss(-1)) / (2 * step), slope, 1e-5 * std::abs(slope)) << text << ": " << name;
    }
    const Tensors chunked = evaluate_chunked(call, {});
    const Tensors back = read_results(call, results, convention);
    for (const char* name : {"dk", "dg"}) {
      EXPECT_THAT(back.at(name).values(),
                  ::testing::Pointwise(::testing::DoubleNear(1e-8), chunked.at(name).values()))
          << text << ": " << name;
    }
  }
}

TEST(Conventions, SpellingAnExpressibleCallLosesNothing) {
  for (const Operator* op : operators()) {
    for (const std::string& text : every_setting_and_preset()) {
      const Convention convention = Convention::parse(text);
      const Case c = testing::case_for(*op, "lengths=70,3 H=2", 8);
      const Call call = expressible(build_call(c), convention);
      const Call back = read_spelled_call(spell_call(call, convention), convention);
      for (const auto& [name, tensor] : call.tensors()) {
        EXPECT_TRUE(tensor.identical(back.tensor(name))) << op->name << ", " << text << ": " << name;
      }
    }
  }
}

TEST(Conventions, EveryTensorOfSlotsKeepsOffTheReservedOne) {
  const Convention convention = Convention::parse("vllm-decode,heads=tiled");
  const Case c = Case::parse(
      "gdn B=6 T=3 H=2 HV=4 K=8 V=4 pool=padded output_token_states=true "
      "with=state_indices,final_state_indices,token_state_indices");
  const Call plain = build_call(c, false), call = expressible(plain, convention);
  const Call spelled = spell_call(call, convention);
  for (const char* name : {"state_indices", "final_state_indices", "token_state_indices"}) {
    for (int64_t i = 0; i < plain.tensor(name).size(); ++i)
      EXPECT_EQ(spelled.tensor(name).get(i), plain.tensor(name).get(i) + 1) << name;
  }
  EXPECT_TRUE(same_arguments(read_spelled_call(spelled, convention), call));
  EXPECT_EQ(spelled.find_field("token_states")->shape, (Shape{6, 3, 4, 4, 8}));
}

TEST(Conventions, ParsesPresetsAndSettings) {
  EXPECT_EQ(Convention::parse(" mlx, scale = argument norm=sum,").text(), "state=vk,gate=linear");
  EXPECT_EQ(Convention::parse("mlx").value("norm"), "sum");
  EXPECT_EQ(Convention::parse("norm_eps=0.00001").text(), "norm_eps=1e-5");
  EXPECT_TRUE(Convention::parse("norm_eps=1e-06").standard());
  EXPECT_THAT(Convention::parse("ggml").description(), HasSubstr("d99724f"));
  EXPECT_THAT(Convention::parse("ggml,state=kv").description(), HasSubstr("changed"));
  EXPECT_TRUE(Convention::parse("").standard());
  for (const char* bad : {"vlm", "state", "state=", "=vk", "state=kk", "colour=red", "state=vk,mlx",
                          "mlx,gate_base=2", "norm_eps=0", "norm_eps=1e-6x"}) {
    EXPECT_THROW(Convention::parse(bad), InputError) << bad;
  }
}

}  // namespace
}  // namespace fla_verify
