// run, compare, export, inspect and diagnose, through the program.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"
#include "verify/formats/files/case_file.h"
#include "verify/report/formats.h"
#include "verify/testing/program.h"

namespace fla_verify::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

const char* const kLine = "gated_oja_rule lengths=3,6 H=2 HV=4 K=8 V=4";

class CaseFiles : public ::testing::Test {
 protected:
  Finished shell(const std::string& command) const {
    return run_shell("cd " + shell_quote(scratch.path().string()) + " && " + command);
  }

  // Writes the case's inputs as `name`, after `change`.
  void write(
      const std::string& name, const std::function<void(TensorFile&)>& change = [](TensorFile&) {}) const {
    TensorFile contents = {build_call(Case::parse(kLine)).tensors(), {{"op", "gated_oja_rule"}}};
    change(contents);
    write_safetensors(scratch / name, contents);
  }

  void expect_refusal(const std::string& command, const std::string& says) const {
    const Finished run = shell("fla-verify " + command);
    EXPECT_EQ(run.code, 2) << command;
    EXPECT_THAT(run.err, AllOf(HasSubstr(says), HasSubstr("cause:"), HasSubstr("fix:"))) << command;
  }

  ScratchDir scratch;
};

TEST_F(CaseFiles, ExportedCasesAreRunElsewhereAndCompared) {
  ASSERT_EQ(
      shell("fla-verify export --out cases --case 'kda T=9 K=8 V=4' --case 'based T=5 V=8' && mkdir results")
          .code,
      0);
  EXPECT_EQ(shell("fla-verify compare cases").code, 3);
  for (const std::string name : {"kda-000.safetensors", "based-000.safetensors"}) {
    ASSERT_EQ(shell("fla-verify run cases/" + name + " --impl cpu -o results/" + name).code, 0);
  }
  EXPECT_THAT(shell("fla-verify compare results").out, HasSubstr("PASS  2 cases passed"));
  EXPECT_THAT(shell("fla-verify compare cases/ results/").out, HasSubstr("PASS  2 cases passed"));

  // Results alone, and only some of them; one is wrong.
  const fs::path path = scratch / "results/kda-000.safetensors";
  const CaseFile file = read_case_file(path);
  write_safetensors(path, {{{"o", file.results.at("o")}, {"dq", file.results.at("dk")}}});
  const Finished run = shell("fla-verify compare cases results --json report.json");
  EXPECT_EQ(run.code, 1);
  EXPECT_THAT(run.out, AllOf(StartsWith("FAIL  kda  dq is"),
                             HasSubstr("final_state, dk, dv, dg, dbeta and dinitial_state: not given")));
  EXPECT_EQ(shell(read_report(scratch / "report.json").cases.at(1).replay).code, 1);
  EXPECT_EQ(shell("fla-verify compare cases results --forward-only --map final_state=").code, 0);

  fs::rename(path, scratch / "results/stray.safetensors");
  expect_refusal("compare cases results", "belong to no case");
}

TEST_F(CaseFiles, ExportedCasesNeedAllTheirResults) {
  const std::string run = "fla-verify run --impl cpu ", gate = "fla-verify compare cases res";
  const std::string first = "cases/kda-000.safetensors -o res/kda-000.safetensors";
  const std::string second = "cases/kda-001.safetensors -o res/kda-001.safetensors";
  ASSERT_EQ(shell("fla-verify export -o cases --case 'kda T=3 K=4' --case 'kda T=4 K=4' && mkdir res").code,
            0);
  EXPECT_THAT(shell(gate).out, HasSubstr("results are missing for 2 cases"));
  ASSERT_EQ(shell(run + first).code, 0);
  const Finished died = shell(gate);
  EXPECT_EQ(died.code, 3);
  EXPECT_THAT(died.out, HasSubstr("results are missing for 1 case"));
  EXPECT_EQ(shell(gate + " --set scale=9").code, 1);

  ASSERT_EQ(shell(run + second).code, 0);
  EXPECT_EQ(shell(gate).code, 0);
  Tensors results = read_case_file(scratch / "res/kda-001.safetensors").results;
  results.erase("dg");
  write_safetensors(scratch / "res/kda-001.safetensors", {results});
  const Finished partial = shell(gate);
  EXPECT_EQ(partial.code, 3);
  EXPECT_THAT(partial.out, HasSubstr("--map dg="));
  EXPECT_EQ(shell(gate + " --map dg=").code, 0);
  EXPECT_EQ(shell(gate + " --forward-only").code, 0);

  ASSERT_EQ(shell("cp res/kda-000.safetensors res/kda-001.safetensors").code, 0);
  expect_refusal("compare cases res", "the results of another case");
}

TEST_F(CaseFiles, FlagsSupplyAndOverrideTheMetadata) {
  write("bare.safetensors", [](TensorFile& file) { file.metadata.clear(); });
  expect_refusal("run bare.safetensors -o out", "--op NAME. Its tensors fit gated_oja_rule");
  ASSERT_EQ(shell("fla-verify run bare.safetensors -o out --impl cpu --op oja --set scale=0.7").code, 0);
  EXPECT_EQ(shell("fla-verify compare out").code, 0);
  EXPECT_EQ(shell("fla-verify compare out --set scale=0.5").code, 1);
  EXPECT_EQ(shell("fla-verify compare out --precision fp32").code, 1);
  expect_refusal("compare out --set scal=1", "did you mean 'scale'");
  expect_refusal("compare out --set scale", "KEY=VALUE");
  expect_refusal("compare out --precision fp8", "fp8");
}

TEST_F(CaseFiles, BadInputGetsItsCauseAndFix) {
  const auto with = [](const std::string& name, const Tensor& tensor) {
    return [=](TensorFile& file) { file.tensors[name] = tensor; };
  };
  const auto offsets = [&](const std::vector<double>& values) {
    return with("cu_seqlens", Tensor(DType::int32, {3}, values));
  };
  const std::vector<std::pair<std::string, std::function<void(TensorFile&)>>> faults = {
      {"q has rank 3", with("q", Tensor(DType::bf16, {9, 2, 8}))},
      {"k has dtype int32", with("k", Tensor(DType::int32, {1, 9, 2, 8}))},
      {"no multiple",
       [](TensorFile& file) { file.tensors["q"] = file.tensors["k"] = Tensor(DType::bf16, {1, 9, 3, 8}); }},
      {"never decrease", offsets({0, 6, 3})},
      {"only 9 tokens", offsets({0, 3, 10})},
      {"v is missing", [](TensorFile& file) { file.tensors.erase("v"); }},
      {"must be <= 0", [](TensorFile& file) { file.tensors["gv"].set(5, 0.98); }},
      {"use one of", [](TensorFile& file) { file.metadata["op"] = "attention"; }}};
  for (const auto& [says, change] : faults) {
    write("bad.safetensors", change);
    expect_refusal("compare bad.safetensors", says);
    expect_refusal("run bad.safetensors -o out", says);
  }
  write("cut.safetensors");
  fs::resize_file(scratch / "cut.safetensors", fs::file_size(scratch / "cut.safetensors") - 1);
  for (const std::string command : {"compare", "inspect", "diagnose", "run -o out"}) {
    expect_refusal(command + " cut.safetensors", "truncated");
    expect_refusal(command + " absent.safetensors", "No such file");
  }
  EXPECT_FALSE(fs::exists(scratch / "out"));
}

TEST_F(CaseFiles, OneBadFileDoesNotCostTheOthersTheirVerdicts) {
  write("good.safetensors");
  write("bad.safetensors", [](TensorFile& file) { file.tensors.erase("v"); });
  const Finished run = shell(
      "fla-verify run good.safetensors -o good.safetensors --impl cpu && fla-verify compare . --json "
      "out.json");
  EXPECT_EQ(run.code, 2);
  const Report report = read_report(scratch / "out.json");
  EXPECT_EQ(report.cases.at(0).status, Status::pass);
  EXPECT_EQ(report.verdict(), Verdict::inconclusive);
}

TEST_F(CaseFiles, NoOutputOverwritesAnInputOrAnotherOutput) {
  write("case");
  expect_refusal("compare case --json ./case", "named twice");
  expect_refusal("diagnose case --cut case", "named twice");
  expect_refusal("compare case --json a --html a", "named twice");
  expect_refusal("compare case --junit missing/a", "cannot be written");
}

TEST_F(CaseFiles, NoOutputOverwritesAFileInsideADump) {
  fs::create_directory(scratch / "dump");
  write("dump/inputs.safetensors", [](TensorFile& file) { file.tensors.erase("beta"); });
  write_file(scratch / "dump/options.json", R"({"beta": {"dtype": "bf16", "shape": [1, 9, 4]}})");
  write_file(scratch / "dump/beta.bin", std::string(72, '\0'));
  for (const std::string file : {"inputs.safetensors", "options.json", "beta.bin"}) {
    for (const std::string command : {"compare --json", "inspect --html", "diagnose --cut", "run -o"})
      expect_refusal(command + " dump/" + file + " dump", "named twice");
  }
  for (int again = 0; again < 2; ++again)
    EXPECT_EQ(shell("fla-verify inspect dump --json dump/report.json").code, 0);
}

TEST_F(CaseFiles, NoOutputOverwritesTheKernel) {
  write("case");
  for (const std::string file : {"k.py", "k.so"}) write_file(scratch / file, "source");
  for (const std::string command : {"check --json", "fuzz --html", "gradcheck --junit", "bench --markdown",
                                    "run case -o", "diagnose case --cut"}) {
    expect_refusal(command + " k.py --impl ./k.py:f", "named twice");
    expect_refusal(command + " k.py --impl k:f", "named twice");
    expect_refusal(command + " k.so --impl k.so:chunk", "named twice");
  }
  expect_refusal("bench --against k.so --json k.so", "named twice");
}

TEST_F(CaseFiles, RunInPlaceKeepsWhatItWouldLose) {
  write("case");
  expect_refusal("run case -o case --json case", "named twice");
  ASSERT_EQ(shell("fla-verify run case -o ./case --impl cpu && cp case first").code, 0);
  EXPECT_FALSE(fs::exists(scratch / "case.~1~"));
  EXPECT_THAT(shell("fla-verify run case -o case --impl oracle").out, HasSubstr("is kept as case.~1~"));
  EXPECT_EQ(shell("cp case second && fla-verify run case -o case --impl cpu --forward-only").code, 0);
  EXPECT_EQ(shell("cmp first case.~1~ && cmp second case.~2~ && fla-verify compare case").code, 0);
}

TEST_F(CaseFiles, RunInPlaceKeepsAnInputWhoseNameGoesToAnother) {
  write("case");
  EXPECT_EQ(shell("cp case first && fla-verify run case -o case --impl cpu --map q=k,k=k").code, 0);
  EXPECT_EQ(shell("cmp first case.~1~").code, 0);
}

TEST_F(CaseFiles, RightGradientsDoNotPassForAMisnamedOutput) {
  const Tensors results = evaluate_oracle(build_call(Case::parse(kLine)));
  write("dump", [&](TensorFile& file) {
    file.tensors["dq"] = results.at("dq");
    file.tensors["attn_result"] = Tensor(DType::bf16, results.at("o").shape());
  });
  expect_refusal("compare dump", "'attn_result' could be");
}

TEST_F(CaseFiles, ADumpNeedsItsForwardOrItsBackward) {
  const Tensors exact = evaluate_oracle(build_call(Case::parse(kLine)));
  const auto code_with = [&](const std::vector<std::string>& names, const std::string& flags = "") {
    write("dump", [&](TensorFile& file) {
      for (const std::string& name : names) file.tensors[name] = exact.at(name);
    });
    return shell("fla-verify compare dump " + flags).code;
  };
  EXPECT_EQ(code_with({"dbeta"}), 3);
  EXPECT_EQ(shell("fla-verify diagnose dump").code, 3);
  EXPECT_EQ(code_with({"o"}), 3);  // it has cotangents
  EXPECT_EQ(code_with({"o"}, "--forward-only"), 0);
  EXPECT_EQ(code_with({"o", "dq"}), 0);
  EXPECT_EQ(code_with({"dq", "dk", "dv"}), 0);
  EXPECT_EQ(code_with({"dq", "dk", "dv"}, "--require-results"), 3);
}

TEST_F(CaseFiles, EveryFileInAFolderIsJudgedOrKeepsItFromPassing) {
  const Tensors exact = evaluate_oracle(build_call(Case::parse(kLine)));
  const auto right = [&](TensorFile& file) { file.tensors.insert(exact.begin(), exact.end()); };
  ASSERT_EQ(shell("mkdir -p dumps/step elsewhere && ln -s step dumps/latest && ln -s .. dumps/step/up").code,
            0);
  write("dumps/step/a.safetensors", right);
  write("elsewhere/wrong.safetensors", [&](TensorFile& file) {
    file.tensors["o"] = file.tensors["v"];
    right(file);
  });
  for (const char* name : {"README", "notes.txt", "train.log", "dump.py"})
    write_file(scratch / "dumps" / name, "saved at step 12");
  for (int again = 0; again < 2; ++again)
    EXPECT_THAT(shell("fla-verify compare dumps --json dumps/report.out2").out, HasSubstr("PASS  1 case"));
  fs::remove(scratch / "dumps/report.out2");

  write("dumps/b.safetensors", right);
  const auto compare_with = [&](const std::string& make) {
    return shell("rm -rf dumps/c* && " + make + " && fla-verify compare dumps");
  };
  for (const char* make :
       {"ln -s ../elsewhere dumps/c", "cp elsewhere/* dumps/c.bin", "cp elsewhere/* dumps/c"})
    EXPECT_EQ(compare_with(make).code, 1) << make;
  for (const char* make :
       {"head -c 64 /dev/zero > dumps/c.bin", "gzip < elsewhere/wrong.safetensors > dumps/c.gz",
        "echo 1.5 -2e3 > dumps/c.txt", "ln -s gone dumps/c"}) {
    const Finished run = compare_with(make);
    EXPECT_EQ(run.code, 3) << make;
    EXPECT_THAT(run.out, HasSubstr("no call could be read from 'dumps/c")) << make;
  }
  const Tensor tensor(DType::bf16, {7});
  write_safetensors(scratch / "positional", {{{"args.0", tensor}, {"args.1", tensor}}});
  EXPECT_EQ(compare_with("rm dumps/b.safetensors && cp positional dumps/c.safetensors").code, 3);
}

TEST_F(CaseFiles, InspectShowsWhatKeepsADumpFromBeingACall) {
  write("dump", [](TensorFile& file) { file.tensors["k"].set(0, NAN); });
  const Finished run = shell("fla-verify inspect dump");
  EXPECT_EQ(run.code, 0);
  EXPECT_THAT(run.out, AllOf(HasSubstr("1 NaN"), HasSubstr("gated_oja_rule B=1 T=9 H=2 HV=4"),
                             HasSubstr("bad input")));
}

TEST_F(CaseFiles, DiagnoseRunsAKernelOnInputsAndCutsItsFaultDown) {
  ASSERT_EQ(shell("fla-verify export --out . --case 'gated_delta_rule T=200 H=2 HV=2 K=16 V=16'").code, 0);
  const std::string diagnose = "fla-verify diagnose gated_delta_rule-000.safetensors";
  const Finished open = shell(diagnose);
  EXPECT_EQ(open.code, 3);
  EXPECT_THAT(open.out, AllOf(StartsWith("DIAGNOSIS  undetermined"), HasSubstr("gate sum")));
  EXPECT_EQ(shell(diagnose + " --impl cpu").code, 0);

  const Finished wrong = shell(diagnose + " --impl cpu --precision fp32 --cut small --json out.json");
  EXPECT_EQ(wrong.code, 1);
  EXPECT_THAT(wrong.out, StartsWith("DIAGNOSIS  the kernel is wrong"));
  EXPECT_EQ(read_report(scratch / "out.json").diagnosis, "kernel");
  EXPECT_EQ(read_case_file(scratch / "small").call.tensor("q").shape(), (Shape{1, 64, 1, 16}));
  EXPECT_EQ(shell("fla-verify compare small").code, 1);
}

}  // namespace
}  // namespace fla_verify::testing
