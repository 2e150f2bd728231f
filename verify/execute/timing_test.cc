#include "verify/execute/timing.h"

#include <gtest/gtest.h>

#include "verify/execute/device/gpu.h"

namespace fla_verify {
namespace {

TEST(Timing, WarmsUpBeforeItCounts) {
  int64_t calls = 0;
  const Timing timing = time_on_host([&] { ++calls; });
  EXPECT_GE(timing.repetitions, 3);
  EXPECT_EQ(calls, timing.repetitions + 1);
}

TEST(Timing, GivesOnlyASlowHostAHeadStart) {
  EXPECT_EQ(flushes_for_head_start(0.01, 0.005, 0.125), 1);
  EXPECT_EQ(flushes_for_head_start(1, 4, 0.125), 1);
  EXPECT_EQ(flushes_for_head_start(4, 3.875, 0.125), 48);
  EXPECT_EQ(flushes_for_head_start(5000, 5000, 0.125), 120);  // a call that waits for the GPU itself
}

TEST(Timing, MeasuresACopyOnTheGpu) {
  if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
  const Gpu gpu(0);
  const double bandwidth = copy_bandwidth(gpu);
  RecordProperty("bytes_per_second", std::to_string(bandwidth));
  EXPECT_GT(bandwidth, 0);
  EXPECT_LT(bandwidth, 1e14);  // events that missed the copy would give more
}

}  // namespace
}  // namespace fla_verify
