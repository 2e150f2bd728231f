#include "gpu/offsets.h"

#include <gmock/gmock.h>

#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::HasSubstr;
using OffsetsTest = DeviceTest;

std::string complaint(DType dtype, const std::vector<double>& offsets) {
  const DeviceTensor tensor(dtype, {std::ssize(offsets)}, offsets);
  return error_of(Error::Kind::kInvalid, [&] { validate_offsets(tensor.view(), 10, nullptr); });
}

TEST_F(OffsetsTest, NamesTheFirstWrongEntry) {
  for (const DType dtype : {DType::kInt32, DType::kInt64}) {
    EXPECT_EQ(complaint(dtype, {0, 0, 4, 4, 9}), "no error");
    EXPECT_THAT(complaint(dtype, {3, 10}), HasSubstr("cu_seqlens[0] is 3, but must be 0"));
    EXPECT_THAT(complaint(dtype, {0, 6, 4, 1}), HasSubstr("cu_seqlens[2] is 4, but cu_seqlens[1] is 6"));
    EXPECT_THAT(complaint(dtype, {0, 4, 11}), HasSubstr("cu_seqlens[2] is 11, but T=10"));
    EXPECT_THAT(complaint(dtype, {}), HasSubstr("cu_seqlens is empty"));
  }
  EXPECT_THAT(complaint(DType::kFp32, {0, 10}), HasSubstr("cu_seqlens is fp32, but must be int32 or int64"));
}

}  // namespace
}  // namespace fla_verify::gpu::testing
