#include <gtest/gtest.h>

#include <cmath>

#include "reference/core/call.h"

namespace fla_verify {
namespace {

// With beta = 2 every token reflects, so a block's transform keeps the length of any vector.
TEST(PathStageFactors, MakeEachBlockAProductOfReflections) {
  const Tensor rows(DType::fp64, {1, 7, 1, 2}), scalars(DType::fp64, {1, 7, 1});
  const Tensors tensors{{"q", rows},
                        {"k", rows},
                        {"v", rows},
                        {"o", rows},
                        {"w1", rows},
                        {"w2", rows},
                        {"L", scalars},
                        {"M", scalars},
                        {"cu_seqlens", Tensor(DType::int32, {3}, std::vector<double>{0, 1, 7})}};
  const Call call(find_operator("path_fwd_stage"), tensors, {{"block_size", "3"}});
  const Tensors factors =
      call.op().derive(call, [](std::string_view /*label*/, Role role, const Shape& shape) {
        std::vector<double> values(element_count(shape), 2);
        for (int t = 0; t < 7 && role == Role::written_key; ++t) {
          values[2 * t] = std::cos(t * t);
          values[2 * t + 1] = std::sin(t * t);
        }
        return Tensor(DType::fp64, shape, values);
      });

  const Tensor &w1 = factors.at("w1"), &w2 = factors.at("w2");
  for (const int first : {1, 4}) {
    double x = 3, y = 4;
    for (int t = first; t < first + 3; ++t) {
      const double along = 3 * w1.get(2 * t) + 4 * w1.get(2 * t + 1);
      x -= along * w2.get(2 * t);
      y -= along * w2.get(2 * t + 1);
    }
    EXPECT_NEAR(std::hypot(x, y), 5, 1e-12);
    EXPECT_GT(std::hypot(x - 3, y - 4), 0.01);
  }
}

}  // namespace
}  // namespace fla_verify
