// The forward scan: scan.cuh, with the step of forward_step.cuh.
#include "gpu/recurrences/chunked/forward_step.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct ForwardStep {
  static constexpr bool kReverse = false;

  // A linear rule always reads.
  template <class Use>
  static FLA_DEVICE void choose(const Problem& p, Use use) {
    if (!p.corrects) {
      use(ForwardCase<false, true>{});
    } else if (p.x_weights != nullptr) {
      use(ForwardCase<true, true>{});
    } else {
      use(ForwardCase<true, false>{});
    }
  }
};

}  // namespace

void find_segment_starts(const Problem& problem, Stream stream) { summarize<ForwardStep>(problem, stream); }
void scan_from_starts(const Problem& problem, Stream stream) { scan<ForwardStep>(problem, false, stream); }

}  // namespace fla_verify::gpu::chunked
