// The noise is measured on the chunked form, so that form must be right wherever cases go.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"
#include "verify/cases/keys.h"
#include "verify/judge/tolerance/rows.h"

namespace fla_verify::tolerance {
namespace {

double norm(const std::vector<double>& squares) {
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

void expect_the_oracle(const Case& c, const Rounding& rounding) {
  const Call call = build_call(c);
  const Tensors exact = evaluate_oracle(call), chunked = evaluate_chunked(call, rounding);
  for (const Field& field : call.results()) {
    const Rows rows(call, field);
    const Tensor& truth = exact.at(field.name);
    EXPECT_LE(norm(error_moments(rows, chunked.at(field.name), truth).square),
              1e-9 * (1 + norm(signal_of(rows, truth).power)))
        << field.name << " of " << c.line();
  }
}

TEST(CleanChunkedForm, EqualsTheOracleInEveryRegime) {
  for (const Operator* op : operators()) {
    for (const CaseKey& key : case_keys(*op)) {
      if (key.kind != CaseKey::Kind::regime) continue;
      for (const std::string& regime : key.choices) {
        Case c = Case(*op).set("T", 70).set(key.name, regime);
        for (const AxisSpec& axis : op->sizes) {
          if (axis.choices.empty()) c.set(axis.name, 8);
        }
        expect_the_oracle(c, {.chunk = 32, .phase = 5});
      }
    }
  }
}

TEST(CleanChunkedForm, EqualsTheOracleAcrossPanelsOfQueries) {
  expect_the_oracle(Case::parse("path_attn T=1000 K=4 V=3 with=dlse,dk_cache"), {.chunk = 64, .phase = 9});
  expect_the_oracle(Case::parse("path_fwd_stage T=300 K=4 V=3 block_size=32"), {});
}

TEST(CleanChunkedForm, EqualsTheOracleForKeysTooWideForFeatures) {
  expect_the_oracle(Case::parse("based T=70 K=40 V=3 with=dz"), {.chunk = 16});
}

// Based brings q and k to one size. Here that would take some rows of dk below fp16's smallest step.
TEST(RealRounding, KeepsTheDigitsOfASmallKeysGradient) {
  const Call call =
      build_call(Case::parse("based lengths=1,3,2,3,3,0,3,2,15,1,0,0,0,2,2,3,0,2,2,2,2 K=16 V=32 dtype=fp16 "
                             "values=fading cotangent=sparse seed=504"));
  const Tensor exact = evaluate_oracle(call).at("dk");
  const Tensor rounded = evaluate_chunked(call, {Rounding::Kind::nearest, Precision::fp16}).at("dk");
  const Rows rows(call, *call.find_field("dk"));
  const std::vector<double> errors = error_moments(rows, rounded, exact).square,
                            power = signal_of(rows, exact).power;
  for (std::size_t row = 0; row < errors.size(); ++row)
    EXPECT_LE(std::sqrt(errors[row]), 0.01 * std::sqrt(power[row]) + 0x1p-23) << "row " << row;
}

}  // namespace
}  // namespace fla_verify::tolerance
