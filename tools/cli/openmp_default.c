/* GCC's OpenMP lets a waiting thread spin for milliseconds. On a busy machine that keeps the awaited thread
 * off its core, and counts against a worker's time limit. OpenMP reads the setting as it is loaded, before
 * anything in the program runs. So this is a library of its own, which the loader starts before that one.
 */
#include <stdlib.h>

__attribute__((constructor)) static void spin_briefly(void) {
  if (!getenv("OMP_WAIT_POLICY")) setenv("GOMP_SPINCOUNT", "2000", /*overwrite=*/0);
}
