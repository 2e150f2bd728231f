// The reverse scan: scan.cuh, with the step of reverse_step.cuh.
#include "gpu/recurrences/chunked/reverse_step.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct ReverseStep {
  static constexpr bool kReverse = true;

  template <class Use>
  static FLA_DEVICE void choose(const Problem& p, Use use) {
    if (p.corrects) {
      use(ReverseCase<true>{});
    } else {
      use(ReverseCase<false>{});
    }
  }
};

}  // namespace

void summarize_reverse(const Problem& problem, const OpenEnds& ends, Stream stream) {
  summarize<ReverseStep>(problem, ends, stream);
}

void scan_reverse(const Problem& problem, Stream stream) { scan<ReverseStep>(problem, nullptr, stream); }

}  // namespace fla_verify::gpu::chunked
