#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "verify/cases/case.h"

namespace fla_verify {
namespace {

// The RMS of each channel.
std::vector<double> sizes(const Tensor& tensor) {
  const int64_t width = tensor.shape().back();
  std::vector<double> sums(width);
  for (int64_t i = 0; i < tensor.size(); ++i) sums[i % width] += tensor.get(i) * tensor.get(i);
  for (double& sum : sums)
    sum = std::sqrt(sum * static_cast<double>(width) / static_cast<double>(tensor.size()));
  return sums;
}

TEST(ChannelScales, OutliersAreAFewChannelsOfTheValues) {
  for (const auto& [line, name] :
       {std::pair("gdn values=outliers", "v"), std::pair("oja values=outliers", "k")}) {
    std::vector<double> size = sizes(build_call(Case::parse(line)).tensor(name));
    std::ranges::sort(size, std::greater());
    EXPECT_GT(size[1], 60 * size[2]) << line;
    EXPECT_LT(size[2], 2 * size.back()) << line;
  }
}

TEST(ChannelScales, OpposedScalesLeaveProductsOfOneSize) {
  for (const char* op : {"gla", "gdn", "oja", "based", "path_attn"}) {
    const Call call = build_call(Case::parse(std::string(op) + " H=2 K=64 values=opposed"));
    const std::vector<double> q = sizes(call.tensor("q"));
    std::vector<double> products = sizes(call.tensor("k"));
    std::ranges::transform(q, products, products.begin(), std::multiplies());
    EXPECT_GT(std::ranges::max(q), 800 * std::ranges::min(q)) << op;
    EXPECT_LT(std::ranges::max(products), 2 * std::ranges::min(products)) << op;
  }
}

}  // namespace
}  // namespace fla_verify
