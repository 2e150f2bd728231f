// Replays the case files in this folder. README.md says where they came from.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "reference/core/evaluate.h"
#include "verify/formats/files/case_file.h"
#include "verify/judge/tolerance/envelope.h"
#include "verify/testing/paths.h"

namespace fla_verify {
namespace {

using ::testing::HasSubstr;
using Names = std::vector<std::string>;

Names files_in(const std::string& folder) {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(testing::source_dir() / "golden" / folder)) {
    names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

CaseFile read(const std::string& folder, const std::string& name) {
  return read_case_file(testing::source_dir() / "golden" / folder / (name + ".safetensors"));
}

std::string test_name(const ::testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::ranges::replace(name, '-', '_');
  return name;
}

void expect_results_of(const CaseFile& file, const Tensors& results) {
  ASSERT_FALSE(file.results.empty());
  for (const auto& [name, want] : file.results) {
    const Tensor& got = results.at(name);
    ASSERT_EQ(got.shape(), want.shape()) << name;
    for (int64_t i = 0; i < want.size(); ++i)
      ASSERT_NEAR(got.get(i), want.get(i), 1e-10) << name << " at " << i;
  }
}

class Vectors : public ::testing::TestWithParam<std::string> {};
class Correct : public ::testing::TestWithParam<std::string> {};
class Faulty : public ::testing::TestWithParam<std::string> {};

TEST_P(Vectors, MatchTheOracle) {
  const CaseFile file = read("vectors", GetParam());
  expect_results_of(file, evaluate_oracle(file.call));
}

TEST_P(Vectors, MatchTheChunkedForm) {
  const CaseFile file = read("vectors", GetParam());
  expect_results_of(file, evaluate_chunked(file.call, {.chunk = 8, .phase = 3}));
}

TEST_P(Correct, RecordingPasses) {
  const CaseFile file = read("recorded/pass", GetParam());
  ASSERT_FALSE(file.results.empty());
  for (const TensorVerdict& verdict : judge(file.call, {file.results, file.allowed_precision()})) {
    EXPECT_EQ(name_of(verdict.status), file.results.contains(verdict.name) ? "pass" : "skipped")
        << verdict.name << " has the ratio " << verdict.ratio.value_or(NAN) << ". " << verdict.note;
  }
}

TEST_P(Faulty, RecordingFailsOnItsWrongTensorsAlone) {
  const std::map<std::string, Names> wrong = {{"based-chunk-fp16-large", {"o"}},
                                              {"oja-chunk-steep-40", {"dv", "dgv"}},
                                              {"oja-recurrent-gva-default-beta", {"o", "final_state"}},
                                              {"path-k64-v32-t600", {"dv"}}};
  const CaseFile file = read("recorded/fail", GetParam());
  for (const TensorVerdict& verdict : judge(file.call, {file.results, file.allowed_precision()})) {
    const char* sound = file.results.contains(verdict.name) ? "pass" : "skipped";
    EXPECT_EQ(name_of(verdict.status),
              std::ranges::count(wrong.at(GetParam()), verdict.name) ? "fail" : sound)
        << verdict.name;
  }
}

TEST(Recordings, AnOverflowingIntermediateIsNamedAsTheCause) {
  const CaseFile file = read("recorded/fail", "based-chunk-fp16-large");
  EXPECT_THAT(judge(file.call, {file.results, file.allowed_precision()}).front().cause,
              HasSubstr("fp16 overflow"));
}

INSTANTIATE_TEST_SUITE_P(Golden, Vectors, ::testing::ValuesIn(files_in("vectors")), test_name);
INSTANTIATE_TEST_SUITE_P(Golden, Correct, ::testing::ValuesIn(files_in("recorded/pass")), test_name);
INSTANTIATE_TEST_SUITE_P(Golden, Faulty, ::testing::ValuesIn(files_in("recorded/fail")), test_name);

}  // namespace
}  // namespace fla_verify
