// TEST(MyKernel, IsRight) { EXPECT_TRUE(fla_verify::passed(fla_verify::verify("gdn", *fla_plugin_entry())));
// }
#pragma once

#include <gtest/gtest.h>

#include "fuzz/verify.h"
#include "verify/report/terminal.h"

namespace fla_verify {

// A run that verified nothing does not pass. The message is the report as the command line prints it.
inline ::testing::AssertionResult passed(const Report& report) {
  return ::testing::AssertionResult(report.verdict() == Verdict::pass) << "\n" << to_terminal(report);
}

}  // namespace fla_verify
