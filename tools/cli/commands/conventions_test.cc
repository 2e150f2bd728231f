// --convention on files, --model and `merge`, through the real program.
#include <gmock/gmock.h>

#include "verify/formats/files/safetensors.h"
#include "verify/report/formats.h"
#include "verify/testing/program.h"

namespace fla_verify {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using testing::Finished;
using ::testing::HasSubstr;

class InScratch : public ::testing::Test {
 protected:
  Finished run(const std::string& command) const {
    return testing::run_shell("cd " + shell_quote((scratch / ".").string()) + " && " + command);
  }

  // Exports one case, and stores the cpu implementation's results with it.
  TensorFile answer(const std::string& convention, const std::string& keys) const {
    const Finished done = run("rm -rf cases answer.* && fla-verify export --out cases --convention " +
                              convention + " --case 'gdn " + keys +
                              "' && fla-verify run cases/*-000.safetensors --impl cpu -o answer.safetensors");
    EXPECT_EQ(done.code, 0) << done.out << done.err;
    return read_safetensors(scratch / "answer.safetensors");
  }

  testing::ScratchDir scratch;
};

TEST_F(InScratch, FilesAreWrittenAndJudgedInAConvention) {
  const TensorFile file = answer("mlx,head_first=true,heads=tiled", "T=70 H=2 HV=4 K=8 V=4");
  EXPECT_THAT(file.tensors.at("final_state").shape(), ElementsAre(1, 4, 4, 8));
  EXPECT_THAT(file.tensors.at("o").shape(), ElementsAre(1, 4, 70, 4));
  EXPECT_GT(file.tensors.at("g").get(0), 0);
  const Finished compared = run("fla-verify compare answer.safetensors");
  EXPECT_EQ(compared.code, 0);
  EXPECT_THAT(compared.out, HasSubstr("gate=linear"));

  const TensorFile pooled = answer("vllm-decode", "T=1 B=5 K=8 V=4 with=state_indices pool=padded");
  EXPECT_EQ(pooled.tensors.at("state_indices").get(1), 0);
  EXPECT_EQ(run("fla-verify compare answer.safetensors").code, 0);
}

TEST_F(InScratch, AFileThatDoesNotStateItsConventionFailsAndIsToldWhichFits) {
  TensorFile file = answer("ggml", "T=20 H=2 HV=4 K=8 V=8");
  file.metadata.erase("convention");
  write_safetensors(scratch / "port.safetensors", file);
  const Finished unaided = run("fla-verify compare port.safetensors");
  EXPECT_EQ(unaided.code, 1);
  EXPECT_THAT(unaided.out, HasSubstr("--convention state=vk,heads=tiled"));
  EXPECT_EQ(run("fla-verify compare port.safetensors --convention ggml").code, 0);
  EXPECT_THAT(run("fla-verify compare port.safetensors --convention vllm").out,
              HasSubstr("compare port.safetensors --convention state=vk"));
}

TEST_F(InScratch, AWrongPresetIsInTheReportAndTheReplayLine) {
  EXPECT_EQ(run("fla-verify check --impl cpu --convention flashinfer --no-shrink --laws none --json r.json "
                "--case 'gdn T=9 K=8 V=4'")
                .code,
            1);
  const Report report = read_report(scratch / "r.json");
  EXPECT_THAT(report.settings.at("convention"), AllOf(HasSubstr("flashinfer"), HasSubstr("0.7.2")));
  EXPECT_THAT(report.cases[0].cause, HasSubstr("--convention flashinfer,state=kv,gate=log"));
  EXPECT_THAT(report.cases[0].replay, HasSubstr("--convention flashinfer "));
  EXPECT_EQ(run(report.cases[0].replay).code, 1);
}

TEST_F(InScratch, AModelGivesItsShapesAndGates) {
  EXPECT_EQ(run("fla-verify fuzz --impl cpu --model Qwen3.5-27B/16 --set T=3 --cases 8 --seed 1 --no-memory "
                "--json r.json")
                .code,
            0);
  const Report report = read_report(scratch / "r.json");
  EXPECT_THAT(report.operators, ElementsAre("gated_delta_rule"));
  EXPECT_THAT(report.cases[1].name, HasSubstr("HV=3 K=128 V=128"));
  EXPECT_THAT(report.cases, ::testing::Contains(::testing::Field(&CaseReport::name, HasSubstr("gate=qwen"))));
  for (const char* bad : {"qwen4", "olmo-hybrid/4", "olmo-hybrid/0", "olmo-hybrid/"}) {
    EXPECT_EQ(run(std::string("fla-verify check --model ") + bad).code, 2) << bad;
  }
}

TEST_F(InScratch, MergedShardsHaveTheCasesOfOneProcess) {
  const std::string fuzz =
      "fla-verify fuzz kkt --impl cpu --set T=3 --cases 20 --seed 3 --no-memory -j1 --json ";
  ASSERT_EQ(run(fuzz + "whole.json && " + fuzz + "0.json --shard 0/2 && " + fuzz + "1.json --shard 1/2").code,
            0);
  EXPECT_EQ(run("fla-verify merge 1.json 0.json --json merged.json").code, 0);
  const Report whole = read_report(scratch / "whole.json"), merged = read_report(scratch / "merged.json");
  ASSERT_EQ(merged.cases.size(), whole.cases.size());
  for (size_t i = 0; i < whole.cases.size(); ++i) EXPECT_EQ(merged.cases[i].name, whole.cases[i].name);
  EXPECT_EQ(merged.coverage.at("scaled_dot_kkt").features, whole.coverage.at("scaled_dot_kkt").features);

  EXPECT_EQ(run("fla-verify merge 0.json").code, 3);
  EXPECT_EQ(run("fla-verify merge 0.json 1.json --json 1.json").code, 2);
  const Finished cut = run("head -c 300 1.json > cut.json; fla-verify merge 0.json cut.json");
  EXPECT_EQ(cut.code, 2);
  EXPECT_THAT(cut.out, HasSubstr("shard 1/2 is missing"));
}

}  // namespace
}  // namespace fla_verify
