// Part of every test program. Large cases take ten seconds a run, so only the tests that are about them ask
// for them.
#include <cstdlib>

namespace {

[[maybe_unused]] const int kSet = setenv("FLA_VERIFY_LARGE", "0", 1);

}  // namespace
